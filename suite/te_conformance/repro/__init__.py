"""Reproducers: one case of a check, as a script that needs nothing of this suite."""
