"""The kernels that measure and scale lists of gradients, as Megatron clips with them."""

import math
from typing import Any

import pytest
import torch
from torch import Tensor

from te_conformance.checks.marks import uses
from te_conformance.judge.exactly import equal
from te_conformance.judge.measure import Expectations
from te_conformance.judge.updates import judge_norms, judge_stored, rounding
from te_conformance.reference import optimizers
from te_conformance.reference.scaling import fp32
from te_conformance.spec import BF16, FP16, FP32, Precision
from te_conformance.targets.base import Parts
from te_conformance.workloads.update.updates import packed

pytestmark = [pytest.mark.te, pytest.mark.fp8, pytest.mark.numerics, uses(Parts)]

FULL = pytest.mark.full
# Kernels read by fours where a tensor's address and size allow it, in chunks of 65536 elements.
# A launch takes up to 110 tensors and 320 chunks.
SIZES = {
    "ragged": [65536 + 2052, 4, 1, 3, 2048, 65536 + 1, 515],
    "many": [1 + index % 37 for index in range(230)],
    "empty_inside": [0, 5, 0, 33],
    "empty_last": [5, 33, 0],
}
FACTOR = fp32(0.3)

lists = pytest.mark.parametrize(
    "sizes", ["ragged", "many", *(pytest.param(name, marks=FULL) for name in list(SIZES)[2:])]
)
dtypes = pytest.mark.parametrize(
    "precision", [FP32, *(pytest.param(precision, marks=FULL) for precision in (BF16, FP16))]
)


def draw(sizes: list[int], precision: Precision, seed: int) -> list[Tensor]:
    """Each tensor, and its two ends, count about equally in the norm."""
    generator = torch.Generator().manual_seed(seed)
    tensors = [torch.randn(size, generator=generator) / math.sqrt(size or 1) for size in sizes]
    for tensor in tensors:
        tensor[:1], tensor[-1:] = 0.75, -1.25
    return [tensor.to(precision.dtype) for tensor in tensors]


def launch(target: Parts, kernel: str, lists: list[list[Tensor]], *args: object) -> Any:
    """The result, and the flag for values that are not finite."""
    flag = torch.zeros(1, dtype=torch.int, device=target.device)
    copies = [list(tensors) for tensors in lists]
    return target.part("multi_tensor_applier")(target.part(kernel), flag, copies, *args), flag


def norms_of(tensors: list[Tensor]) -> Tensor:
    return torch.stack([tensor.double().norm() for tensor in tensors])


@dtypes
@lists
def test_clipping_finds_the_norm_and_scales_every_gradient(
    target: Parts, precision: Precision, sizes: str, seed: int, expect: Expectations
) -> None:
    drawn = draw(SIZES[sizes], precision, seed)
    gradients = packed(drawn, target.device)
    (norm, _), _ = launch(target, "multi_tensor_l2norm", [gradients], False)
    _, flag = launch(target, "multi_tensor_scale", [gradients, gradients], FACTOR)
    wanted = (torch.cat(drawn).double() * FACTOR).float().to(precision.dtype)
    expect(
        judge_norms("norm", norm, norms_of(drawn).norm()),
        equal("scaled gradients", torch.cat(gradients), wanted, "each is one FP32 product"),
        equal("flag", flag, torch.zeros(1), "all gradients are finite"),
    )


@dtypes
@pytest.mark.parametrize("sizes", ["ragged", pytest.param("many", marks=FULL)])
def test_each_gradient_has_its_norm(
    target: Parts, precision: Precision, sizes: str, seed: int, expect: Expectations
) -> None:
    drawn = draw(SIZES[sizes], precision, seed)
    factor = torch.full((1,), FACTOR, device=target.device)
    for kernel, factors in {"l2norm": [], "unscale_l2norm": [factor]}.items():
        gradients = packed(drawn, target.device)
        (norm, each), _ = launch(target, f"multi_tensor_{kernel}", [gradients], *factors, True)
        wanted = norms_of(drawn) * FACTOR ** len(factors)
        expect(
            judge_norms(kernel, norm, wanted.norm()),
            judge_norms(f"{kernel} of each", each, wanted),
            equal("gradients", torch.cat(gradients), torch.cat(drawn), "a norm only reads"),
        )


@dtypes
@pytest.mark.parametrize("kernel", ["scale", pytest.param("scale_tensor", marks=FULL)])
def test_scaling_converts_between_dtypes(
    target: Parts, precision: Precision, kernel: str, seed: int, expect: Expectations
) -> None:
    drawn = draw(SIZES["ragged"], precision, seed)
    factor = FACTOR if kernel == "scale" else torch.full((1,), FACTOR, device=target.device)
    for dtype in (torch.float32, torch.bfloat16, torch.float16):
        sources = packed(drawn, target.device)
        results = packed([torch.ones_like(x, dtype=dtype) for x in drawn], target.device)
        launch(target, f"multi_tensor_{kernel}", [sources, results], factor)
        wanted = (torch.cat(drawn).double() * FACTOR).float().to(dtype)
        expect(
            equal(f"results in {dtype}", torch.cat(results), wanted, "each is one FP32 product"),
            equal("sources", torch.cat(sources), torch.cat(drawn), "they are only read"),
        )


@dtypes
def test_a_gradient_that_is_not_finite_shows_in_the_norm(
    target: Parts, precision: Precision, seed: int, expect: Expectations
) -> None:
    """Trainers skip a step, or stop, by the norm or by the flag."""
    drawn, why = draw(SIZES["ragged"], precision, seed), "one gradient is not finite"
    for index, place, value in [(0, -1, math.inf), (2, 0, math.nan), (5, -1, -math.inf)]:
        gradients = packed(drawn, target.device)
        gradients[index][place] = value
        (norm, _), norm_flag = launch(target, "multi_tensor_l2norm", [gradients], False)
        _, scale_flag = launch(target, "multi_tensor_scale", [gradients, gradients], FACTOR)
        expect(
            equal("norm", norm, torch.tensor([abs(value)]), why),
            equal("flags", torch.cat([norm_flag, scale_flag]), torch.ones(2), why),
        )


@FULL
@pytest.mark.parametrize("precision", [BF16])
@pytest.mark.parametrize(
    "side",
    [
        pytest.param(46592, marks=pytest.mark.only_on("cuda", gib=(38, 1e9))),  # 2.17e9 elements.
        pytest.param(512, marks=pytest.mark.only_on("cpu")),
    ],
)
def test_a_huge_parameter_is_clipped_and_updated_to_its_end(
    target: Parts, precision: Precision, side: int, seed: int, expect: Expectations
) -> None:
    """An embedding of 131072 x 16384 has 2^31 elements. This takes 26 GB."""
    ends = torch.stack(draw([side, side], precision, seed))
    weight = torch.nn.Parameter(torch.zeros(side, side, dtype=ends.dtype, device=target.device))
    weight.grad = gradient = torch.zeros_like(weight)
    gradient[0], gradient[-1] = ends.to(target.device)
    (norm, _), _ = launch(target, "multi_tensor_l2norm", [[gradient]], False)
    launch(target, "multi_tensor_scale", [[gradient], [gradient]], 0.25)
    settings = {"lr": 0.5, "betas": (0.5, 0.75), "eps": 2**-8, "weight_decay": 0.0}
    target.part("FusedAdam")([weight], **settings).step()

    got = torch.stack([weight[0], weight[-1]]).detach().cpu().double()
    start = {"weight": torch.zeros_like(got)}
    wanted = optimizers.adam(start, ends.double() / 4, settings, 1)["weight"]
    stored = rounding(wanted.value, ends.dtype)
    expect(
        judge_norms("norm", norm, ends.double().norm()),
        judge_stored("weight", got, wanted, stored, "first and last row"),
    )
