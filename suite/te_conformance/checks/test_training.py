"""A GPT learns to continue arithmetic sequences, in FP8 as in BF16."""

import pytest
import torch

from te_conformance.checks.cases import SIZES
from te_conformance.checks.marks import uses
from te_conformance.judge import training as judge
from te_conformance.judge.exactly import equal
from te_conformance.judge.measure import Expectations
from te_conformance.spec import BF16, DELAYED, IN_BLOCKS, Precision, Recipe, TransformerLayer
from te_conformance.targets.base import Target
from te_conformance.workloads.language import sequences
from te_conformance.workloads.language.gpt import GPT, Size
from te_conformance.workloads.language.training import PROMPTS, Trained, Trainer

pytestmark = [
    pytest.mark.training,
    pytest.mark.fp8,
    uses(TransformerLayer),
    pytest.mark.parametrize("size", SIZES),
]

SWEEP = [
    Recipe("current"),
    Recipe("delayed", history=1024),
    Recipe("delayed", "E4M3"),
    Recipe("delayed", "E4M3", history=1024),
    *(precision.recipe for precision in IN_BLOCKS),
]
FP8 = [
    DELAYED,
    *(pytest.param(Precision("bf16", r), marks=pytest.mark.full) for r in SWEEP),
]


@pytest.mark.parametrize("precision", [BF16, *FP8])
def test_loss_needs_attention_and_no_sight_of_the_future(
    trained: Trained, size: Size, precision: Precision, expect: Expectations
) -> None:
    loss, floor = trained(size, precision).final_loss, sequences.loss_floor(size.length)
    expect(judge.judge_loss(loss, size.name, floor, sequences.LOSS_WITHOUT_ATTENTION))


@pytest.mark.parametrize("precision", FP8)
def test_fp8_tracks_bf16(
    trained: Trained, size: Size, precision: Precision, expect: Expectations
) -> None:
    expect(judge.judge_gap(trained(size, precision).losses, trained(size, BF16).losses, size.name))


@pytest.mark.parametrize("precision", [BF16, *FP8])
def test_greedy_generation_continues_the_stride(
    trained: Trained, size: Size, precision: Precision, expect: Expectations
) -> None:
    expect(judge.judge_continuations(trained(size, precision).continued, PROMPTS, size.name))


@pytest.mark.parametrize("precision", [DELAYED])
def test_no_scale_collapses_or_keeps_saturating(
    trained: Trained, size: Size, precision: Precision, expect: Expectations
) -> None:
    assert precision.recipe
    run = trained(size, precision)
    expect(*judge.judge_amaxes(run.amaxes), *judge.judge_scales(run.peaks, precision.recipe))


@pytest.mark.parametrize("precision", [BF16])  # In FP8, all tokens share one scale.
@torch.no_grad()
def test_later_tokens_do_not_change_earlier_logits(
    target: Target, size: Size, precision: Precision, seed: int, expect: Expectations
) -> None:
    model, half = GPT(target, size, precision, seed), size.length // 2
    tokens = sequences.draw(4, size.length, torch.Generator().manual_seed(seed)).to(target.device)
    changed = torch.cat([tokens[:, :half], (tokens[:, half:] + 1) % sequences.VOCABULARY], dim=1)
    why = "the causal mask gives later tokens a weight of exactly zero"
    expect(equal("earlier logits", model(changed)[:, :half], model(tokens)[:, :half], why))


@pytest.mark.parametrize("precision", [Precision("bf16", Recipe("delayed", "E5M2"))])
def test_pure_e5m2_is_refused(target: Target, size: Size, precision: Precision, seed: int) -> None:
    trainer = Trainer(GPT(target, size, precision, seed))
    with pytest.raises(
        ValueError, match=r"E5M2|Unsupported FP8 format"
    ):  # TE's wording changes in 2.21.
        trainer.step(trainer.batch())
