"""A trained model with its weights stored in FP8 is as good as in BF16, in half the memory."""

import math

import pytest
import torch
import torch.nn.functional as F

from te_conformance.checks.cases import SIZES
from te_conformance.checks.marks import uses
from te_conformance.judge.measure import Expectations, Measure
from te_conformance.spec import BF16, CURRENT, Precision, TransformerLayer
from te_conformance.targets.base import Fp8Weights
from te_conformance.workloads.language import sequences
from te_conformance.workloads.language.gpt import GPT, Size
from te_conformance.workloads.language.training import SEED, Trained

pytestmark = [pytest.mark.state, uses(TransformerLayer, Fp8Weights)]


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("precision", [CURRENT])
def test_fp8_weights_keep_perplexity_and_accuracy(
    target: Fp8Weights, trained: Trained, size: Size, precision: Precision, expect: Expectations
) -> None:
    weights = trained(size, BF16).weights
    held_out = sequences.draw(32, size.length + 1, torch.Generator().manual_seed(SEED + 2))
    given, wanted = held_out[:, :-1].to(target.device), held_out[:, 1:].flatten()

    @torch.no_grad()
    def score(precision: Precision) -> tuple[float, float, int]:
        model = GPT(target, size, precision, SEED, precision.recipe, weights).eval()
        logits = model(given).flatten(0, 1).cpu()
        perplexity = math.exp(F.cross_entropy(logits, wanted))
        accuracy = (logits.argmax(-1) == wanted).float().mean().item()
        return perplexity, accuracy, target.weight_bytes(model.layers)

    perplexity, accuracy, memory = (
        a / b for a, b in zip(score(precision), score(BF16), strict=True)
    )
    why = "FP8 moves each logit by a few percent, which changes few predictions"
    halved = "FP8 halves the weight matrices, and biases and norms are under 2% of a layer"
    expect(
        Measure("perplexity, FP8 over BF16", perplexity, why, high=1.05, best=1),
        Measure("accuracy, FP8 over BF16", accuracy, why, low=0.97, best=1),
        Measure("weight memory, FP8 over BF16", memory, halved, high=0.52, best=0.5),
    )
