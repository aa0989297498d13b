"""Detects the device, the software stack and their capabilities."""
