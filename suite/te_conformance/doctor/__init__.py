"""Says whether this machine can run FP8, and if not, why. It answers even without torch."""
