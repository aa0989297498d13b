"""Every fault, by name."""

from faults import (  # noqa: F401
    aimed,
    in_attention,
    in_block_kernels,
    in_cards,
    in_experts,
    in_kernels,
    in_loss,
    in_models,
    in_neighbours,
    in_options,
    in_ranks,
    in_savings,
    in_scaled_mm,
    in_steps,
    in_te_python,
    in_torch_target,
    in_update,
    in_upgrades,
)
from faults.fault import CATALOGUE

__all__ = ["CATALOGUE"]
