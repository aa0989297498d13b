"""Diagnoses whether this machine can run FP8, and if not, why. Works without torch."""
