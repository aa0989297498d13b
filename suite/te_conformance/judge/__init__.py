"""Tolerances and comparisons. Pure functions; each limit has its reason beside it."""
