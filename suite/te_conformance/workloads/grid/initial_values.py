"""The values that TE documents for the parameters of a new module."""

from collections.abc import Iterator

import torch

from te_conformance.judge.exactly import equal
from te_conformance.judge.measure import Measure
from te_conformance.spec.grid import Row
from te_conformance.spec.options import OPS
from te_conformance.workloads.grid.blocks import INITIAL, Block

DEVIATION = 0.023
"""Of the normal distribution that TE's modules draw from. `te.ops` draw as `nn.Linear` does."""
# With the 2^14 elements of the smallest matrix, chance moves its deviation by 0.6% and its mean by
# 0.8% of that. Quantized parameters add up to 3%.
SLACK = 0.1


def judge_initial_values(row: Row, block: Block) -> Iterator[Measure]:
    centred = block.init.get("zero_centered_gamma", False)
    for name, parts in block.parts().items():
        got, subject = torch.cat([part.detach().float() for part in parts]), f"initial {name}"
        if got.dim() == 1:
            is_gamma = "weight" in name and (not centred or "_norm." in name)
            why = "a norm starts as the identity, and every other vector at zero"
            yield equal(subject, got, torch.full_like(got, is_gamma), why)
        elif row.has("init_method"):
            method, got = list(INITIAL)["fc2_" in name or "proj." in name], got.bfloat16()
            yield equal(subject, got, torch.full_like(got, INITIAL[method]), f"{method} sets it")
        else:
            deviation = (3 * got.shape[1]) ** -0.5 if row.module in OPS else DEVIATION
            spread, mean = (moment.item() / deviation for moment in torch.std_mean(got))
            off = max(abs(spread - 1), abs(mean))
            why = f"it is drawn with mean 0 and deviation {deviation:.3g}"
            yield Measure(f"{subject}, distance from its distribution", off, why, high=SLACK)
