"""The names that users write their own checks with. See docs/your-checks.md."""

from collections.abc import Callable

import pytest
from torch import Tensor, nn

from te_conformance.judge.measure import Measure
from te_conformance.spec import (
    BF16,
    BLOCK_SCALING,
    CURRENT,
    DELAYED,
    FP16,
    FP32,
    MXFP8,
    NVFP4,
    Attention,
    GroupedLinear,
    LayerNormLinear,
    LayerNormMLP,
    Linear,
    ModuleSpec,
    Norm,
    Precision,
    Recipe,
    TransformerLayer,
)
from te_conformance.targets.base import Target, lacking
from te_conformance.workloads.modules import comparing
from te_conformance.workloads.modules.problems import Data

__all__ = [
    "BF16",
    "BLOCK_SCALING",
    "CURRENT",
    "DELAYED",
    "FP16",
    "FP32",
    "MXFP8",
    "NVFP4",
    "Attention",
    "GroupedLinear",
    "LayerNormLinear",
    "LayerNormMLP",
    "Linear",
    "Measure",
    "Norm",
    "Precision",
    "Recipe",
    "TransformerLayer",
    "compare",
]


def compare(
    target: Target,
    spec: ModuleSpec,
    precision: Precision,
    *,
    tokens: tuple[int, ...] | None = None,
    seed: int = 0,
    sampled: bool = False,
    build: Callable[[dict[str, Tensor]], nn.Module] | None = None,
) -> list[Measure]:
    """Runs a forward and backward pass, and measures the output and every gradient against float64.

    `tokens` is the input's shape without its last axis. `sampled` judges a large Linear on a
    sample that touches every output tile. `build` makes your own module in place of the target's,
    from CPU weights with TE's names. Skips the check if the target lacks the module or recipe,
    which on `te` must be listed as unsupported.
    """
    needs: list[type | str] = [] if build else [type(spec)]
    missing = lacking(target, needs + ([precision.recipe.scaling] if precision.recipe else []))
    if missing and target.name != "te":
        pytest.skip(f"the {target.name} target lacks {', '.join(missing)}")
    if tokens is None:
        tokens = (sum(spec.rows),) if isinstance(spec, GroupedLinear) else (64, 4)
    return comparing.compare(target, spec, precision, tokens, Data(), seed, sampled, build)
