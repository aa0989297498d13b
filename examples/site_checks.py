"""A site's own checks: its shapes, its fork of a module, and its kernel.

te-conformance run examples/site_checks.py                    # only these
te-conformance run -m fp8 --checks=examples/site_checks.py    # beside the suite's
"""

import pytest
import torch

from te_conformance.api import BF16, CURRENT, MXFP8, LayerNormMLP, Linear, Measure, Norm, compare

# BF16 keeps 8 significant bits, so one rounding errs by at most 2^-8. The kernel rounds twice.
SWIGLU_LIMIT = 2 * 2**-8


@pytest.mark.parametrize("precision", [BF16, CURRENT, MXFP8])
@pytest.mark.parametrize("spec", [Linear(384, 1152), LayerNormMLP(384, 1024, activation="swiglu")])
def test_our_shapes(target, spec, precision, seed, expect):
    expect(*compare(target, spec, precision, tokens=(128, 2), seed=seed))


@pytest.mark.parametrize("precision", [BF16])
def test_our_rms_norm(target, precision, seed, expect):
    def build(weights):
        norm = torch.nn.RMSNorm(384, eps=1e-5, device=target.device, dtype=precision.dtype)
        norm.load_state_dict(weights)
        return norm

    expect(*compare(target, Norm(384, "RMSNorm"), precision, seed=seed, build=build))


def our_swiglu(gate, up):
    return torch.nn.functional.silu(gate) * up


@pytest.mark.bf16
def test_our_swiglu_kernel(target, seed, expect):
    gate, up = torch.randn(2, 256, 384, generator=torch.Generator().manual_seed(seed)).bfloat16()
    got = our_swiglu(gate.to(target.device), up.to(target.device)).cpu()
    exact = gate.double() / (1 + (-gate.double()).exp()) * up.double()
    error = (got - exact).norm() / exact.norm()
    expect(Measure("relative error", error, "two roundings to BF16", high=SWIGLU_LIMIT))
