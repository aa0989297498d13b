"""Mixtures of experts: routing, permuting and padding."""
