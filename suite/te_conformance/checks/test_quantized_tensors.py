"""A quantized parameter behaves as the tensor that it stands for, in what trainers do with it."""

import copy
import pickle
from collections.abc import Callable

import pytest
import torch
from torch import Tensor

from te_conformance.checks.marks import uses
from te_conformance.judge.exactly import equal
from te_conformance.judge.measure import Expectations
from te_conformance.spec import CURRENT, DELAYED, IN_BLOCKS, Precision
from te_conformance.targets.base import Parts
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
