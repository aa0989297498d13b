"""torch.compile matches eager mode."""

import pytest
import torch

from te_conformance.judge.measure import Expectations
from te_conformance.judge.modules import judge_module
from te_conformance.machine import compilers
from te_conformance.spec import CURRENT, LayerNormMLP, Linear, ModuleSpec, Precision
from te_conformance.targets.base import Target
from te_conformance.workloads.modules import problems
from te_conformance.workloads.modules.problems import Data

pytestmark = pytest.mark.state


# TE refuses delayed scaling under torch.compile.
@pytest.mark.parametrize("precision", [CURRENT])
@pytest.mark.parametrize(
    "spec",
    [
        pytest.param(Linear(128, 128), id="Linear"),
        pytest.param(LayerNormMLP(128, 256), id="LayerNormMLP", marks=pytest.mark.full),
    ],
)
@pytest.mark.parametrize(
    "backend",
    [
        "aot_eager",
        pytest.param("inductor", marks=[pytest.mark.only_on("cuda"), pytest.mark.full]),
    ],
)
def test_compiled_errs_as_eager_does(
    target: Target,
    backend: str,
    spec: ModuleSpec,
    precision: Precision,
    seed: int,
    expect: Expectations,
) -> None:
    """Not bit for bit: a compiler may drop the roundings between the operations that it fuses."""
    if backend == "inductor":
        try:
            compilers.try_c()
        except RuntimeError as error:
            pytest.skip(f"Inductor cannot run: {str(error).splitlines()[0]}")
    problem = problems.draw(spec, precision.dtype, (256,), Data(input=5, gradient=0.01), seed)
    eager = problem.run_after_warmup(target, precision.recipe)
    torch.compiler.reset()
    module = target.build(spec, problem.weights)
    module.compile(backend=backend)
    compiled = problem.run(target, module, precision.recipe)
    expect(*judge_module(spec, precision, compiled, problem.exact, eager))
