"""What healthy kernels may do and a CPU does not: the limits must pass it, and little more."""

import pytest
import torch

from te_conformance.checks.cases import LINEAR
from te_conformance.checks.test_block_casts import patchwork
from te_conformance.judge.block_casts import judge_block_cast
from te_conformance.reference import blocks
from te_conformance.reference.arithmetic import Ideal
from te_conformance.reference.formats import E2M1, E4M3, truncate
from te_conformance.spec import BF16, CURRENT, FP32, NVFP4
from te_conformance.targets.scaled_mm import TorchTarget
from te_conformance.workloads.modules.linear_gemms import _sample, judge_each_element

CASES = {case.label: case for case in LINEAR}
TARGET = TorchTarget(torch.device("cpu"))


def most_used(measures):
    return max(measure.used for measure in measures)


def with_split_k(precision, parts, seed):
    """The weight gradient as cuBLAS's in-place reduction leaves it, which rounds most often."""
    problem = CASES["many_tokens"].draw(precision, seed)
    x, dy = problem.x.double(), problem.dy.double()
    if precision.recipe:
        x, dy = Ideal(precision).quantize("input", x), Ideal(precision).quantize("gradient", dy)
    total = torch.zeros((), dtype=torch.bfloat16)
    for x_part, dy_part in zip(x.chunk(parts), dy.chunk(parts), strict=True):
        total = total + (dy_part.T @ x_part).bfloat16()
    got = problem.run_after_warmup(TARGET, precision.recipe) | {"grad(weight)": total}
    judged = judge_each_element(problem, got, precision) if precision.recipe else None
    measures = judged or problem.judge(got, precision)
    return [measure for measure in measures if "grad(weight)" in measure.subject]


@pytest.mark.parametrize("precision", [BF16, CURRENT], ids=str)
def test_split_k_in_bf16_passes(precision):
    used = [most_used(with_split_k(precision, p, seed)) for p in (8, 64) for seed in range(5)]
    print(f"at most {max(used):.0%} of a limit")
    assert max(used) < 0.8


@pytest.mark.parametrize("precision", [BF16, CURRENT], ids=str)
def test_a_running_sum_in_bf16_still_fails(precision):
    assert most_used(with_split_k(precision, parts=512, seed=0)) > 1


def test_an_fp32_bias_gradient_may_come_from_a_tf32_gemm():
    problem = CASES["plain"].draw(FP32, seed=0)
    got = problem.run_after_warmup(TARGET, None)

    def summed_with(mantissa_bits):
        total = truncate(problem.dy.double(), mantissa_bits).sum((0, 1)).float()
        return most_used(problem.judge(got | {"grad(bias)": total}, FP32))

    assert summed_with(10) < 0.5
    assert summed_with(7) > 1


def test_nvfp4_ties_may_fall_either_way():
    """Up to 2.13, TE divides by 6 where it now multiplies. With this amax, many scales tie."""
    x = patchwork((256, 384), binades=2, seed=0).clamp(-7.875, 7.875)
    largest, overall = blocks.block_amax(x.float(), 1, 16), torch.tensor(448 * 6 / 7.875)
    scales = E4M3.round(largest / 6 * overall) / overall
    assert not torch.allclose(scales, blocks.quantize(x, NVFP4.recipe, "input").scales, rtol=0.01)

    def passes(scales):
        copy = (E2M1.round(x / scales), scales)
        return all(m.passed for m in judge_block_cast(x, [copy], NVFP4.recipe, "input"))

    assert passes(scales)
    scales[7, 16:32] *= 1.125
    assert not passes(scales)


@pytest.mark.parametrize("stride", [1, 4, 16])
def test_a_sample_touches_every_tile_and_every_place_within_one(stride):
    sample = _sample(2048, stride)
    assert torch.equal(sample // stride, torch.arange(2048 // stride))
    assert set((sample % stride).tolist()) == set(range(stride))
