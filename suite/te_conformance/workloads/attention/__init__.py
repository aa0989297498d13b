"""Attention, its dropout and its rotary positions."""
