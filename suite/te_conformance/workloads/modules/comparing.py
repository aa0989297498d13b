"""Runs a module on a target and compares it with the reference, as strictly as is valid."""

from collections.abc import Callable
from functools import lru_cache

from torch import Tensor, nn

from te_conformance.judge.measure import Measure
from te_conformance.spec import Attention, Linear, ModuleSpec, Norm, Precision
from te_conformance.targets.base import Target
from te_conformance.workloads.modules import linear_gemms, problems
from te_conformance.workloads.modules.problems import Data

# All targets run a case in a row, so one cached problem lets them share its references.
draw = lru_cache(maxsize=1)(problems.draw)

# No kernel for training sizes has a tile under 16 x 16.
ELEMENT_STRIDE = 16
# Local errors are judged on 16 x 16 samples, which then span a tile of 64 x 64.
STATISTICAL_STRIDE = 4


def compare(
    target: Target,
    spec: ModuleSpec,
    precision: Precision,
    tokens: tuple[int, ...],
    data: Data,
    seed: int,
    sampled: bool = False,
    build: Callable[[dict[str, Tensor]], nn.Module] | None = None,
) -> list[Measure]:
    """`te_conformance.api.compare` describes the arguments."""
    recipe = precision.recipe
    if sampled and not isinstance(spec, Linear):
        raise ValueError(f"only a Linear can be sampled, not a {type(spec).__name__}")
    if recipe and recipe.attention:
        raise ValueError("FP8 attention has no reference: cuDNN does not say where it rounds")
    problem = draw(spec, precision.dtype, tokens, data, seed)
    module = build({n: w.clone() for n, w in problem.weights.items()}) if build else None
    got = problem.run_after_warmup(target, recipe, module)

    stochastic = recipe is not None and recipe.stochastic
    if sampled and stochastic:
        return linear_gemms.judge_statistically(problem, got, precision, STATISTICAL_STRIDE)
    if sampled:
        return linear_gemms.judge_each_element(problem, got, precision, ELEMENT_STRIDE)
    if isinstance(spec, Linear) and recipe and not stochastic:
        return linear_gemms.judge_each_element(problem, got, precision)
    return problem.judge(
        got, precision.unquantized if isinstance(spec, Norm | Attention) else precision
    )
