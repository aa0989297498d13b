"""Limits on a cross entropy that is computed in FP32, whatever the type of its logits."""

import math

import torch
from torch import Tensor

from te_conformance.judge.measure import Measure
from te_conformance.judge.roundings import rounding, within
from te_conformance.judge.statistically import FP32_NOISE

# A GPU's exp() flushes what is below FP32's smallest normal number, 2^-126.
UNDERFLOW = 2.0**-120


def judge_loss(got: Tensor, exact: Tensor, logits: Tensor, smoothing: float) -> Measure:
    """Label smoothing subtracts the mean logit, so the tolerance grows with the logits."""
    largest = logits.double().nan_to_num(0, 0, 0).abs().max()
    size = exact.abs() + math.log(logits.shape[-1]) + smoothing * largest
    why = "the loss is computed in FP32, from terms of this size"
    return within("loss", got, exact, FP32_NOISE * size, why)


def judge_gradient(
    got: Tensor, exact: Tensor, logits: Tensor, wanted: Tensor, weights: Tensor, rounded_once: bool
) -> Measure:
    """The gradient is `weights * (softmax - wanted)`. The tolerance grows with both terms."""
    predicted = logits.double().softmax(-1)
    # exp() turns the rounding of its argument, and of that times log2(e), into a relative error.
    of_exp = -4 * rounding(torch.float32) * predicted.xlogy(predicted)
    size = predicted + wanted
    room = weights * (FP32_NOISE * size + of_exp + UNDERFLOW) + UNDERFLOW * (weights > 0)
    if rounded_once:
        why = "a gradient that is computed in FP32 is rounded once, at the end"
        return within("grad(logits)", got, exact, room + rounding(got.dtype) * exact.abs(), why)
    why = "both terms, their difference and its product with the weight may each be rounded"
    return within("grad(logits)", got, exact, room + 3 * rounding(got.dtype) * weights * size, why)
