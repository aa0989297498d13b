"""A GPU over CPU memory, so that the suite and TE's Python take their CUDA branches.

It knows which device each tensor is on and what CUDA refuses. It has none of a GPU's kernels,
streams, rounding or speed.
"""
