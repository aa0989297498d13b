"""Lets Transformer Engine's real Python run on a CPU, by standing in for its compiled part.

It tests how the suite calls TE, and how TE's Python handles state. It cannot test TE's kernels,
device placement, fused attention or streams. Its formulas follow TE's CUDA sources and share
nothing with the suite's reference.
"""
