"""The bytes that a rank holds of layers which are split over the ranks."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor, distributed, nn

from te_conformance.judge.measure import Measure
from te_conformance.spec import Precision
from te_conformance.spec.grid import Row
from te_conformance.spec.models import SizedRow
from te_conformance.targets.base import Parts
from te_conformance.workloads.distributed import fsdp
from te_conformance.workloads.distributed.ranks import WORLD, Ranks
from te_conformance.workloads.savings import footprints
from te_conformance.workloads.savings.footprints import BLOCKS, SIZE, Bytes, Layers


def judge(target: Parts, ranks: Ranks, row: Row, split: str) -> Iterator[Measure]:
    """A rank needs for each of its own tokens what one rank does, and its share of a parameter."""
    counted = ranks.run(_footprint, target.name, row, split)[0]
    got = {moment: Bytes(*values.tolist()) for moment, values in counted.items()}
    square = SizedRow(row.module, row.recipe, row.options, size=SIZE._replace(out=SIZE.width))
    return footprints.judge(square, got, with_peak=False, shards=WORLD)


class _Pair(nn.Sequential):
    def forward(self, x: Tensor) -> Tensor:
        for layer in self:
            y = layer(x)
            # A column-parallel layer gives some features of every rank's tokens.
            x = x + y.view_as(x)
        return x


def _footprint(target: Parts, rank: int, row: Row, split: str) -> dict[str, Tensor]:
    build = partial(_layers, target, row.module, row.precision, split, bool(row.options))
    counted = footprints.footprint(target, build, (SIZE.length, 2, SIZE.width), torch.bfloat16)
    return {moment: torch.tensor(values) for moment, values in counted.items()}


def _layers(target: Parts, module: str, precision: Precision, split: str, in_fp8: bool) -> Layers:
    options = {"params_dtype": precision.dtype, "device": target.device, "bias": False}
    if split == "sequence":
        options |= {"tp_group": distributed.group.WORLD, "sequence_parallel": True}
        options["parallel_mode"] = "column"
    if in_fp8:  # Block-scaled parameters can be made only after sharding.
        with target.storing(precision.recipe):
            fsdp.require_hooks(target.part(module)(*[SIZE.width] * 2, **options))
        options["device"] = "meta"
    with target.storing(precision.recipe if in_fp8 else None):
        model = _Pair(*(target.part(module)(*[SIZE.width] * 2, **options) for _ in range(BLOCKS)))
    if split == "fsdp":
        for part in (*model, model):
            fsdp.fully_sharded(part, target.device, reshard=True)
        for layer in model if in_fp8 else ():
            layer.reset_parameters()  # type: ignore[operator]

    def forward(x: Tensor) -> Tensor:
        with target.autocast(precision.recipe):
            return model(x)

    return Layers(forward, BLOCKS * (1 + ("MLP" in module)) * SIZE.width**2, model.zero_grad)
