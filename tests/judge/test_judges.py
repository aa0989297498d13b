"""The numerical judges, on results that are spoilt in known ways."""

import math

import pytest
import torch

from te_conformance.checks.cases import FUSED
from te_conformance.judge import training
from te_conformance.judge.exactly import all_equal, equal
from te_conformance.judge.measure import Expectations, Measure
from te_conformance.judge.modules import judge_module
from te_conformance.reference.arithmetic import Exact, Ideal
from te_conformance.spec import CURRENT, Recipe
from te_conformance.targets.scaled_mm import TorchTarget
from te_conformance.workloads.language import sequences


@pytest.fixture(scope="module", params=[c for c in FUSED if c.label == "plain"], ids=str)
def judged(request):
    """The measures that fail when a healthy FP8 result is passed through `spoil`."""
    problem, target = request.param.draw(CURRENT, seed=0), TorchTarget(torch.device("cpu"))
    got, bf16 = (
        problem.run_after_warmup(target, CURRENT.recipe),
        problem.run_after_warmup(target, None),
    )
    references = problem.solve(Exact()), problem.solve(Ideal(CURRENT))

    def missed(name, spoil):
        spoilt = got | {name: spoil(got[name].clone(), bf16[name])}
        measures = judge_module(problem.spec, CURRENT, spoilt, *references)
        return {m.subject.removeprefix(f"{name}, ") for m in measures if not m.passed}

    return missed


def zero_a_tile(x, _):
    x.view(-1, x.shape[-1])[8:24, 8:24] = 0
    return x


def one_nan(x, _):
    x.view(-1)[5] = math.nan
    return x


@pytest.mark.parametrize("name", ["output", "grad(input)"])
def test_each_kind_of_damage_fails_its_own_measure(judged, name):
    assert judged(name, lambda x, _: x) == set()
    assert "gain" in judged(name, lambda x, _: x * 1.02)
    assert "gain" in judged(name, lambda x, _: x * 0.98)
    assert "error ratio" in judged(name, lambda _, bf16: bf16)
    assert "local error ratio" in judged(name, zero_a_tile)
    assert len(judged(name, one_nan)) == 3


def test_a_failure_says_got_allowed_where_and_why():
    with pytest.raises(AssertionError) as failure:
        Expectations()(Measure("gain", 1.5, "a reason", low=0.9, high=1.1, where="row 3"))
    wanted = "gain: got 1.5, allowed 0.9 to 1.1\n  where: row 3\n  why this limit: a reason"
    assert str(failure.value) == wanted


def test_expecting_nothing_fails():
    with pytest.raises(AssertionError, match="nothing was measured"):
        Expectations()(*all_equal({}, {}, ""))


def test_equality_sees_one_bit_a_missing_tensor_and_a_shape():
    one = torch.ones(3)
    assert equal("x", one / 0 * 0, one / 0 * 0, "").passed
    assert not equal("x", one.nextafter(one * 2), one, "").passed
    assert not equal("x", one[:1], one, "").passed
    assert not all_equal({}, {"x": one}, "")[0].passed
    assert not all_equal({"x": one}, {}, "")[0].passed


@pytest.mark.parametrize(
    ("loss", "passes"), [(0.13, True), (1.89, False), (0.009, False), (math.nan, False)]
)
def test_loss_window(loss, passes):
    bounds = sequences.loss_floor(32), sequences.LOSS_WITHOUT_ATTENTION
    assert training.judge_loss(loss, "small", *bounds).passed == passes


@pytest.mark.parametrize(("peak", "passes"), [(440, True), (0.1, False), (900, False)])
def test_scale_health(peak, passes):
    [measure] = training.judge_scales({"input": torch.full((30,), peak)}, Recipe("delayed"))
    assert measure.passed == passes
