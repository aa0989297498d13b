"""Delayed scaling's amax history and scales match an independent model bit for bit."""

import math
from dataclasses import replace

import pytest
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, rule, run_state_machine_as_test

from te_conformance.checks.cases import FUSED, Case, cross
from te_conformance.checks.modelled_linear import ModelledLinear
from te_conformance.judge.measure import Expectations
from te_conformance.judge.statistically import judge_amax
from te_conformance.reference.arithmetic import Exact, Ideal
from te_conformance.spec import DELAYED, Precision, Recipe
from te_conformance.targets.base import Target
from te_conformance.workloads.modules.problems import WARMUP_STEPS

pytestmark = [pytest.mark.scaling]

MAGNITUDES = st.integers(-20, 20).map(lambda exponent: 1.7**exponent)
WHICH = st.sampled_from([(0, 1), (0,), (1,)])


@pytest.mark.parametrize("recipe", [Recipe("delayed"), Recipe("delayed", "E4M3")])
def test_any_sequence_of_steps_follows_the_model(
    target: Target, recipe: Recipe, seed: int, expect: Expectations
) -> None:
    class TwoLinears(RuleBasedStateMachine):
        @initialize(
            margin=st.integers(0, 3),
            history=st.sampled_from([1, 2, 3, 5]),
            algo=st.sampled_from(["max", "most_recent"]),
        )
        def build(self, margin: int, history: int, algo: str) -> None:
            target.reset()
            self.recipe = replace(recipe, margin=margin, history=history, amax_algo=algo)  # type: ignore[arg-type]
            self.layers = [ModelledLinear(target, self.recipe, seed + i) for i in range(2)]

        @rule(which=WHICH, x=MAGNITUDES, dy=MAGNITUDES)
        def train(self, which: tuple[int, ...], x: float, dy: float) -> None:
            expect(*ModelledLinear.step(self.layers, which, x, dy))

        @rule(which=WHICH, x=MAGNITUDES)
        def forward_only(self, which: tuple[int, ...], x: float) -> None:
            expect(*ModelledLinear.step(self.layers, which, x, dy=None))

        @rule(x=st.sampled_from([0.0, math.inf, 1.0]), dy=st.sampled_from([0.0, math.inf, 1.0]))
        def train_on_zero_or_infinity(self, x: float, dy: float) -> None:
            expect(*ModelledLinear.step(self.layers, (0, 1), x, dy))

        @rule(factor=st.sampled_from([0.3, 3.0]))
        def change_weights(self, factor: float) -> None:
            for layer in self.layers:
                layer.scale_weight(factor)

    run_state_machine_as_test(TwoLinears)


@pytest.mark.parametrize(
    "recipe",
    [
        Recipe("delayed"),
        Recipe("delayed", history=4, amax_algo="most_recent"),
        Recipe("delayed", history=2, margin=2),
        # TE rolls the history in chunks of 256 rows.
        Recipe("delayed", history=300),
        pytest.param(Recipe("delayed", history=1024), marks=pytest.mark.full),
    ],
)
def test_a_spike_counts_for_exactly_one_window(
    target: Target, recipe: Recipe, seed: int, expect: Expectations
) -> None:
    layers = [ModelledLinear(target, recipe, seed)]
    for magnitude in [1.0, 500.0] + [1.0] * (recipe.history + 1):
        expect(*ModelledLinear.step(layers, (0,), magnitude, magnitude))


@pytest.mark.parametrize(
    ("case", "precision"), cross([c for c in FUSED if c.label in ("plain", "llama")], [DELAYED])
)
def test_fused_modules_record_the_amax_of_each_operand(
    target: Target, case: Case, precision: Precision, seed: int, expect: Expectations
) -> None:
    problem = case.draw(precision, seed)
    module = target.build(problem.spec, problem.weights)
    for _ in range(WARMUP_STEPS):
        problem.run(target, module, precision.recipe)
    states = target.scaling_state(module)
    exact, ideal = problem.once(
        "operands",
        precision,
        lambda: [problem.gemm_operands(a) for a in (Exact(), Ideal(precision))],
    )
    for name in exact:
        recorded = states[name].history[-1].item()
        expect(judge_amax(name, recorded, exact[name], ideal[name], precision.dtype))
