"""Whether dropout drops at its stated rate, and each weight independently."""

import math

from torch import Tensor

from te_conformance.judge.measure import Measure
from te_conformance.judge.statistically import SIGMAS

# FlashAttention compares a random byte with its threshold.
RESOLUTION = 1 / 256
_AXES = ("call", "token", "head", "key")


def judge_dropped(dropped: Tensor, visible: Tensor, rate: float) -> list[Measure]:
    """Both tensors are [call, token, head, key]. Masked weights are left out of the counts."""
    measures = [_share("all weights", dropped[visible], rate)]
    for axis, name in enumerate(_AXES):
        size = dropped.shape[axis]
        for where, pairs, side in (("next", (-1, 2), axis + 1), ("opposite", (2, -1), axis)):
            (first, second), (one, other) = (
                t.narrow(axis, 0, size - size % 2).unflatten(axis, pairs).unbind(side)
                for t in (dropped, visible)
            )
            if (after_a_drop := second[first & one & other]).numel():
                measures.append(_share(f"the {where} {name} of a dropped one", after_a_drop, rate))
    return measures


def _share(name: str, dropped: Tensor, rate: float) -> Measure:
    slack = SIGMAS * math.sqrt(rate * (1 - rate) / dropped.numel()) + RESOLUTION
    why = f"the scatter of {dropped.numel()} independent draws, and a threshold of 8 bits"
    got = dropped.double().mean().item()
    return Measure(f"{name}, share dropped", got, why, rate - slack, rate + slack, best=rate)
