"""Every fault, by name."""

from faults import in_block_kernels, in_kernels, in_scaled_mm, in_te_python, in_torch_target  # noqa: F401
from faults.fault import CATALOGUE

__all__ = ["CATALOGUE"]
