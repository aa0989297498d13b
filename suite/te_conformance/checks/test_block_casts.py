"""Block recipes give each block its own scale, in both copies, exactly as they define."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import Tensor

from te_conformance.judge.exactly import equal
from te_conformance.judge.measure import Expectations, Measure
from te_conformance.judge.statistically import SIGMAS
from te_conformance.reference import blocks
from te_conformance.reference.formats import E2M1, E4M3
from te_conformance.spec import BLOCK_SCALING, MXFP8, NVFP4, Operand, Precision
from te_conformance.targets.base import BlockCast, BlockTarget

pytestmark = pytest.mark.scaling

SHAPES = st.sampled_from([(128, 128), (256, 384), (160, 96)])
SEEDS = st.integers(0, 2**31)


@pytest.mark.parametrize("operand", ["input", "weight"])
@pytest.mark.parametrize("precision", [BLOCK_SCALING, MXFP8])
@given(shape=SHAPES, binades=st.integers(0, 60), draw=SEEDS)
def test_each_block_of_each_copy_has_its_own_power_of_two(
    target: BlockTarget,
    precision: Precision,
    operand: Operand,
    expect: Expectations,
    shape: tuple[int, int],
    binades: int,
    draw: int,
) -> None:
    for name, got, wanted in copies(target, patchwork(shape, binades, draw), precision, operand):
        expect(*exactly(name, got, wanted))


@pytest.mark.parametrize("precision", [BLOCK_SCALING, MXFP8])
def test_scales_step_exactly_at_each_power_of_two(
    target: BlockTarget, precision: Precision, expect: Expectations
) -> None:
    """Block maxima on either side of every boundary that BF16 can reach, and blocks of zeros."""
    maxima = 2.0 ** torch.arange(-126, 127, dtype=torch.float64)[:, None] * torch.tensor(
        [0, 1.7421875, 1.75, 1.7578125]
    )
    column = torch.cat([maxima.flatten(), torch.zeros(12)])[:, None]
    x = (column * torch.linspace(1, 0.5, 128).clamp(min=0.75)).bfloat16()
    x[:, ::32] = column
    x[x < torch.finfo(x.dtype).smallest_normal] = 0
    name, got, wanted = copies(target, x, precision, "input")[0]
    expect(*exactly(name, got, wanted))


@pytest.mark.parametrize("precision", [MXFP8])
@pytest.mark.parametrize("codes", [range(1, 255), [0, 255]], ids=["ordinary", "extreme"])
def test_every_mxfp8_scale_code_decodes(
    target: BlockTarget, precision: Precision, codes: list[int], expect: Expectations
) -> None:
    scale_codes = torch.tensor(codes, dtype=torch.uint8).repeat(512)[:512].view(128, 4)
    elements = torch.arange(56, 64, dtype=torch.uint8).repeat(128, 16)  # From 1 to just under 2.
    got = target.decode_mxfp8(elements.to(target.device), scale_codes.to(target.device))
    wanted = E4M3.decode(elements) * blocks.e8m0(scale_codes).repeat_interleave(32, 1)
    expect(equal("values", got, wanted, "byte e stands for 2^(e - 127), and 255 for NaN"))


@pytest.mark.parametrize("operand", ["input", "weight"])
@pytest.mark.parametrize("precision", [NVFP4])
@given(shape=st.sampled_from([(128, 128), (256, 384)]), binades=st.integers(0, 6), draw=SEEDS)
def test_nvfp4_scales_twice_and_mixes_the_columns(
    target: BlockTarget,
    precision: Precision,
    operand: Operand,
    expect: Expectations,
    shape: tuple[int, int],
    binades: int,
    draw: int,
) -> None:
    why = (
        "releases differ in the last bit of a scale, and in rounding the Hadamard transform to "
        "BF16, which moves a few values to a neighbour; a wrong rule moves most"
    )
    for name, got, wanted in copies(target, patchwork(shape, binades, draw), precision, operand):
        distance = ((got.elements * got.scales - wanted.values) / wanted.scales).nan_to_num(0)
        moved = (distance.abs() > E2M1.spacing(wanted.elements) / 4).double().mean().item()
        expect(Measure(f"{name}, share of values that differ", moved, why, high=0.08))


@pytest.mark.parametrize("precision", [NVFP4])
def test_nvfp4_rounds_gradients_up_as_often_as_they_are_near(
    target: BlockTarget, precision: Precision, seed: int, expect: Expectations
) -> None:
    x = patchwork((512, 512), 3, seed)
    (_, got, wanted), (_, again, _) = (copies(target, x, precision, "gradient")[0] for _ in "12")
    step = E2M1.spacing(wanted.scaled)
    lower = (wanted.scaled.abs() / step).floor()
    chance, up = wanted.scaled.abs() / step - lower, got.elements.abs() / step - lower
    strays = ((up != 0) & (up != 1)).double().mean().item()
    expect(Measure("share not at a neighbour", strays, "only a scale's last bit may", high=0.01))

    # Hardware draws few random bits for each value, so its chances are a little coarse.
    for quarter in range(4):
        among = (chance * 4).floor() == quarter
        slack = SIGMAS / 2 / math.sqrt(among.sum()) + 2**-7
        bias = (up - chance)[among].mean().item()
        why = f"unbiased rounding of {int(among.sum())} values, to {SIGMAS:g} sigma"
        expect(Measure(f"bias in quarter {quarter}", bias, why, low=-slack, high=slack))
    differ = (got.elements != again.elements).double().mean().item()
    expected = (2 * chance * (1 - chance)).mean().item()
    why = "each cast draws new random numbers"
    expect(Measure("change between casts", differ / expected, why, low=0.9, high=1.1, best=1))


def patchwork(shape: tuple[int, int], binades: int, seed: int) -> Tensor:
    """Magnitudes differ from row to row and from patch to patch, so no two blocks agree."""
    generator = torch.Generator().manual_seed(seed)
    patches = torch.rand(shape[0] // 16, shape[1] // 16, generator=generator)
    exponents = patches.repeat_interleave(16, 0).repeat_interleave(16, 1)
    exponents = (exponents - torch.rand(shape[0], 1, generator=generator)) * binades
    return (torch.randn(shape, generator=generator) * exponents.exp2()).bfloat16()


def copies(
    target: BlockTarget, x: Tensor, precision: Precision, operand: Operand
) -> list[tuple[str, BlockCast, blocks.Blocks]]:
    recipe = precision.recipe
    assert recipe
    rows, columns = target.cast_blocks(x.to(target.device), recipe, operand)
    return [
        ("row-wise copy", rows, blocks.quantize(x, recipe, operand)),
        ("column-wise copy", columns, blocks.quantize_columns(x, recipe, operand)),
    ]


def exactly(name: str, got: BlockCast, wanted: blocks.Blocks) -> list[Measure]:
    why = "each block's scale is the smallest power of two that keeps its maximum within E4M3"
    return [
        equal(f"{name}, scales", got.scales, wanted.scales, why),
        equal(f"{name}, elements", got.elements, wanted.elements, "nearest even", wanted.scaled),
    ]
