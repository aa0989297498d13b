"""The statistics that TE's debug features log, and that logging them changes nothing."""

from collections.abc import Callable, Iterator
from dataclasses import replace

import torch
from torch import Tensor

from te_conformance.judge.measure import Measure
from te_conformance.judge.shards import judge_shard
from te_conformance.spec import Precision
from te_conformance.spec.grid import Row
from te_conformance.targets.base import Parts
from te_conformance.workloads.grid.blocks import WIDTH, gaussian
from te_conformance.workloads.grid.training import Training

FORMULAS: dict[str, Callable[[Tensor], Tensor]] = {
    "min": torch.min,
    "max": torch.max,
    "mean": torch.mean,
    "std": torch.std,
    "l1_norm": lambda x: x.abs().sum(),
    "l2_norm": torch.norm,
    "cur_amax": lambda x: x.abs().max(),
    "dynamic_range": lambda x: (x.abs().max() / x[x != 0].abs().min()).log2(),
}
# TE may take each microbatch's part of a statistic in BF16, with two roundings.
TWO_ROUNDINGS = 2.0**-7


def judge_results(target: Parts, row: Row, seed: int) -> Iterator[Measure]:
    with target.repeatable({}):
        wanted = Training(target, row, seed).run().tensors
        with target.logging(list(FORMULAS)) as logged:
            got = Training(target, row, seed).run().tensors
    yield Measure("logged statistics", len(logged), "logging was on", low=1, best=len(logged))
    for name in wanted:
        measure = judge_shard(name, got[name], wanted[name], row.precision.dtype)
        yield replace(measure, subject=f"{name}, distance from the run that logs nothing")


def judge_values(target: Parts, precision: Precision, seed: int) -> Iterator[Measure]:
    """Over two microbatches of other sizes and means, which TE must combine."""
    parts = [(64, 1.0), (192, -3.0)]
    xs, dys = (
        [(gaussian((n, WIDTH), seed + n + i) + mean).to(precision.dtype) for n, mean in parts]
        for i in range(2)
    )
    weight = (gaussian((WIDTH, WIDTH), seed) + 0.5).to(precision.dtype)
    with target.repeatable({}), target.logging(list(FORMULAS)) as logged:
        place = {"device": target.device, "params_dtype": precision.dtype}
        linear = target.part("Linear", "name")(WIDTH, WIDTH, name="layer", **place)
        linear.weight.detach().copy_(weight)
        for x, dy in zip(xs, dys, strict=True):
            with target.autocast(precision.recipe):
                y = linear(x.to(target.device, copy=True).requires_grad_())
            y.backward(dy.to(target.device))
    tensors = {"activation": torch.cat(xs), "weight": weight, "gradient": torch.cat(dys)}
    for tensor, values in tensors.items():
        for name, formula in FORMULAS.items():
            wanted = formula(values.double()).item()
            error = abs(logged.get(f"layer_{tensor}_{name}", torch.nan) / wanted - 1)
            why = "it is a statistic of all the step's microbatches, before any cast"
            yield Measure(f"{name} of the {tensor}, relative error", error, why, high=TWO_ROUNDINGS)
