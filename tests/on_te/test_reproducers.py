"""The kinds of call that `ci/repros` has no planted fault for."""

from importlib import import_module

import pytest
import torch

from support import needs_newest_te
from te_conformance.judge.exactly import equal
from te_conformance.judge.measure import Expectations
from te_conformance.repro.failures import reproducer
from te_conformance.repro.script import NoScript
from te_conformance.targets.te import TeTarget

pytestmark = needs_newest_te
A = torch.arange(32 * 32.0).view(32, 32) % 5


@pytest.fixture
def script_for(monkeypatch):
    """Of a GEMM of small integers, while TE's product is changed in that way."""
    te_target = TeTarget(torch.device("cuda" if torch.cuda.is_available() else "cpu"))
    gemm, a = import_module("te_stand_in.gemm"), A.to(te_target.device)

    def check():
        got = te_target.gemm(a, a, ("E4M3", "E4M3"))()
        Expectations()(equal("product", got, A @ A.T, "it is exact"))

    def make(change):
        with monkeypatch.context() as patch:
            patch.setattr(gemm, "product", lambda *args, own=gemm.product: change(own(*args)))
            return reproducer(te_target, 0, "product, differing elements", check)

    return make


def test_a_gemms_script_ends_well_once_the_bug_is_gone(script_for):
    assert script_for(lambda product: product + 1).ending() is None


def test_a_result_that_does_not_repeat_gets_no_script(script_for):
    with pytest.raises(NoScript, match="no single call"):
        script_for(lambda product: product + torch.rand(product.shape, device=product.device))
