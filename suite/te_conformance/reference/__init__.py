"""Reference implementations, in float64 on the CPU.

They must share no code with a target: a shared bug would go undetected.
"""
