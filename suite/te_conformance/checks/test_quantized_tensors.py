"""A quantized parameter behaves as the tensor that it stands for, in what trainers do with it."""

import copy
import pickle
from collections.abc import Callable
from typing import Any

import pytest
import torch
from torch import Tensor

from te_conformance.checks.marks import uses
from te_conformance.judge.exactly import equal
from te_conformance.judge.measure import Expectations, Measure
from te_conformance.spec import CURRENT, DELAYED, IN_BLOCKS, Precision
from te_conformance.targets.base import Parts
from te_conformance.workloads.grid.blocks import gaussian
from te_conformance.workloads.update.stored_weights import StoredWeights

pytestmark = [
    pytest.mark.te,
    pytest.mark.fp8,
    pytest.mark.state,
    pytest.mark.full,
    uses(Parts),
    pytest.mark.parametrize("precision", [DELAYED, CURRENT, *IN_BLOCKS]),
    pytest.mark.filterwarnings("ignore"),
]

SHAPE = (256, 384)
# Half a step of FP4, the coarsest format. The casts themselves are judged exactly elsewhere.
ROUNDING = 0.25
READS: dict[str, Callable[[Tensor], Tensor]] = {
    "contiguous": lambda w: w.contiguous(),
    "view": lambda w: w.view(2, 128, -1),
    "reshape": lambda w: w.reshape(2, 128, -1),
    "transpose": lambda w: w.T,
    "slice": lambda w: w[128:],
    "chunk": lambda w: w.chunk(2)[1],
    "split_columns": lambda w: w.split(128, 1)[1],
    "cat": lambda w: torch.cat([w, w]),
    "multiply": lambda w: w * 2,
}
COPIES: dict[str, Callable[[Tensor], Tensor]] = {
    "clone": lambda w: w.clone(),
    "deepcopy": copy.deepcopy,
    "pickle": lambda w: pickle.loads(pickle.dumps(w)),
}


UPDATES: dict[str, Callable[[Tensor], object]] = {
    "copy_": lambda w: w.copy_(-values(w)),
    "mul_": lambda w: w.mul_(-1),
    "add_": lambda w: w.add_(values(w), alpha=-2),
    "foreach": lambda w: torch._foreach_mul_([w], -1),
    "data": lambda w: w.data.mul_(-1),
}
RANKS = {"2d": (256, 384), "3d": (64, 4, 384), "4d": (2, 32, 4, 384)}
STORED = {"rows": (True, False), "columns": (False, True), "both": (True, True)}
MOVES: dict[str, Callable[[Tensor], Tensor]] = {
    "detach": lambda x: x.detach(),
    "clone": lambda x: x.clone(),
    "float32": lambda x: x.to(torch.float32),
    "cpu": lambda x: x.cpu(),
    "there_and_back": lambda x: x.to("cpu").to(x.device),
}


def values(x: Tensor) -> Tensor:
    return x.float().bfloat16()


@pytest.mark.parametrize("read", READS)
def test_a_quantized_parameter_reads_as_its_values(
    target: Parts, precision: Precision, read: str, seed: int, expect: Expectations
) -> None:
    weight = StoredWeights(target, precision, [SHAPE], seed).weights[0].detach()
    got, wanted = values(READS[read](weight)), READS[read](values(weight))
    expect(equal(read, got, wanted, "quantizing changes the values once, and not their places"))


@pytest.mark.parametrize("way", COPIES)
def test_a_copy_of_a_quantized_parameter_outlasts_an_update(
    target: Parts, precision: Precision, way: str, seed: int, expect: Expectations
) -> None:
    stored = StoredWeights(target, precision, [SHAPE], seed)
    weight = stored.weights[0].detach()
    kept, wanted = COPIES[way](weight), values(weight)
    expect(equal("the new copy", values(kept), wanted, "nothing is cast again"))
    weight.copy_(8 * stored.draw(SHAPE).to(target.device, stored.dtype))
    expect(equal("the copy after an update", values(kept), wanted, "a copy shares no memory"))


@pytest.mark.parametrize("update", UPDATES)
def test_an_update_in_place_reaches_both_copies(
    target: Parts, precision: Precision, update: str, seed: int, expect: Expectations
) -> None:
    """Each of them changes the sign."""
    stored = StoredWeights(target, precision, [SHAPE], seed)
    stored.read(stored.modules[0])
    before = stored.read(stored.modules[0])
    with torch.no_grad():
        UPDATES[update](stored.weights[0])
    why = "casting again adds at most one rounding, and a stale copy is off by twice its norm"
    for name, after in stored.read(stored.modules[0]).items():
        distance = (after + before[name]).norm() / before[name].norm()
        expect(Measure(f"{name}, distance from its negative", distance.item(), why, high=ROUNDING))


@pytest.mark.parametrize("stored", STORED)
@pytest.mark.parametrize("rank", RANKS)
def test_a_quantized_tensor_keeps_its_shape_and_values(
    target: Parts, precision: Precision, rank: str, stored: str, seed: int, expect: Expectations
) -> None:
    assert precision.recipe
    x = gaussian(RANKS[rank], seed).to(target.device, precision.dtype)
    quantized: Any = target.quantized(x, precision.recipe, columnwise=True)
    rows, columns = STORED[stored]
    quantized.update_usage(rowwise_usage=rows, columnwise_usage=columns)
    why = "it stands for the tensor that it was cast from"
    for name, move in MOVES.items() if rows else list(MOVES.items())[:1]:
        moved = move(quantized)
        expect(equal(f"{name}: shape", torch.tensor(moved.size()), torch.tensor(x.shape), why))
        if rows:  # TE does not promise to read a column-wise copy back.
            distance = (moved.float().cpu() - x.cpu()).norm() / x.float().norm().item()
            expect(Measure(f"{name}: relative error", distance.item(), why, high=ROUNDING))
