"""What is right, in float64 on the CPU.

Nothing here may share a formula with a target: a shared mistake would pass unseen.
"""
