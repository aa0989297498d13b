"""Llama and mixture-of-experts blocks train under the recipes published for Megatron."""

import pytest

from te_conformance.checks.marks import uses
from te_conformance.judge import training as judge
from te_conformance.judge.exactly import all_equal
from te_conformance.judge.measure import Expectations
from te_conformance.targets.base import Parts
from te_conformance.workloads.language import sequences
from te_conformance.workloads.language.megatron import (
    CONTROLS,
    LLAMA_CURRENT,
    PUBLISHED,
    RESUMED,
    TRAINED,
    MegatronGPT,
    MegatronTrainer,
    Setup,
    TrainedAs,
)
from te_conformance.workloads.language.training import PROMPTS
from te_conformance.workloads.modules.network import Trace, numbered

pytestmark = [
    pytest.mark.te,
    pytest.mark.fp8,
    pytest.mark.training,
    uses(Parts),
    pytest.mark.usefixtures("megatron_ready"),
]


def each(setups: list[Setup]) -> pytest.MarkDecorator:
    params = [pytest.param(s, marks=[pytest.mark.full] * (s != LLAMA_CURRENT)) for s in setups]
    return pytest.mark.parametrize("setup", params)


@each(CONTROLS + PUBLISHED)
def test_megatron_blocks_learn_the_task(
    trained_as: TrainedAs, setup: Setup, expect: Expectations
) -> None:
    run, floor = trained_as(setup), sequences.loss_floor(TRAINED.length)
    expect(
        judge.judge_loss(run.final_loss, TRAINED.name, floor, sequences.LOSS_WITHOUT_ATTENTION),
        judge.judge_continuations(run.continued, PROMPTS, TRAINED.name),
    )


@pytest.mark.full
@each(PUBLISHED)
def test_megatron_blocks_in_fp8_track_bf16(
    trained_as: TrainedAs, setup: Setup, expect: Expectations
) -> None:
    fp8, bf16 = trained_as(setup).losses, trained_as(setup.control).losses
    expect(judge.judge_gap(fp8, bf16, TRAINED.name))


@each(PUBLISHED)
def test_resumed_megatron_training_equals_uninterrupted(
    target: Parts, setup: Setup, seed: int, expect: Expectations
) -> None:
    def new_trainer(seed: int) -> MegatronTrainer:
        target.reset()
        return MegatronTrainer(MegatronGPT(target, RESUMED, setup, seed), seed)

    def train(trainer: MegatronTrainer) -> Trace:
        steps = range(RESUMED.steps)
        return numbered(
            {i: {"loss": trainer.step(trainer.batch())} | trainer.weights() for i in steps}
        )

    with target.repeatable({}):
        uninterrupted = new_trainer(seed)
        train(uninterrupted)
        saved, wanted = uninterrupted.save(), train(uninterrupted)
        resumed = new_trainer(seed + 1)
        resumed.load(saved)
        got = train(resumed)
    expect(
        *all_equal(got, wanted, "the model's and the optimizer's checkpoints hold all the state")
    )
