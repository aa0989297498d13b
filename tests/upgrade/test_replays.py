"""What a replay makes of another stack, on the `torch` target."""

import math

import pytest
import torch

from te_conformance.judge.replays import judge_result
from te_conformance.spec import BF16, DELAYED, Linear, TransformerLayer
from te_conformance.spec.models import Sized
from te_conformance.targets.scaled_mm import TorchTarget
from te_conformance.workloads.modules import problems
from te_conformance.workloads.recording import packing, recorder, replayer

TARGET = TorchTarget(torch.device("cpu"))
LINEAR = Sized(Linear(128, 128), 128, DELAYED)
LAYER = Sized(TransformerLayer(64, 64, heads=2), 64, DELAYED)
SAMPLED = Sized(Linear(272, 256), 16, DELAYED)


def recorded(layer):
    TARGET.reset()
    return recorder.unpacked(packing.pack(recorder.record(TARGET, layer, seed=1)), layer)


def replayed(layer, tree):
    TARGET.reset()
    return replayer.replay(TARGET, layer, tree).summary


def round_differently(monkeypatch):
    mm = torch._scaled_mm

    def noisy(*operands, out_dtype, **options):
        result = mm(*operands, out_dtype=out_dtype, **options).float()
        return (result * (1 + 2e-3 * torch.randn_like(result))).to(out_dtype)

    monkeypatch.setattr(torch, "_scaled_mm", noisy)


@pytest.mark.parametrize("layer", [LINEAR, LAYER, SAMPLED], ids=str)
def test_the_same_stack_is_identical_and_other_kernels_are_within_rounding(layer, monkeypatch):
    tree = recorded(layer)
    assert replayed(layer, tree).outcome == "identical"
    round_differently(monkeypatch)
    found = replayed(layer, tree)
    assert (found.outcome, found.detail[:3]) == ("differs within rounding", "by ")


@pytest.mark.parametrize("name", ["grad(input)", "grad(weight)", "grad(bias)"])
def test_one_percent_in_a_gradient_is_named_under_other_kernels(name, monkeypatch):
    tree = recorded(LINEAR)
    tree["steps"][0]["results"][name] *= 1.01
    round_differently(monkeypatch)
    found = replayed(LINEAR, tree)
    assert found.outcome == "differs beyond rounding"
    assert found.detail.startswith(f"first step 1, {name}")


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (lambda t: t["optimizer"]["state"][0]["exp_avg"].zero_(), "after loading, exp_avg(weight)"),
        (lambda t: t["optimizer"]["param_groups"][0].update(lr=2**-10), "step 1, master_param"),
        (lambda t: t["steps"][1]["scaling"]["amax(gradient)"].mul_(2), "step 2, amax(gradient)"),
        (lambda t: t["steps"][1]["results"]["output"][3, 5].fill_(math.nan), "step 2, output"),
    ],
)
def test_changed_state_is_named(change, named):
    tree = recorded(LINEAR)
    change(tree)
    found = replayed(LINEAR, tree)
    assert found.outcome == "differs beyond rounding"
    assert named in found.detail


def test_a_refused_checkpoint_comes_with_the_reason_and_the_way_out():
    tree = recorded(LINEAR)
    tree["model"]["renamed"] = tree["model"].pop("bias")
    with pytest.raises(replayer.DoesNotLoad, match=r"model is refused: .*renamed.* Way out: load"):
        replayed(LINEAR, tree)


def test_the_size_of_a_gradient_that_is_only_rounding_is_free():
    problem = problems.draw(LAYER.spec, torch.bfloat16, (64, 1), problems.Data(), seed=1)
    name = "grad(self_attention.layernorm_qkv.key_bias)"
    old = problem.run_after_warmup(TARGET, None)
    new = old | {name: old[name] * 1.125}
    assert all(
        m.passed for m in judge_result(LAYER.spec, BF16, name, new, old, problem.exact[name])
    )


def test_a_case_without_steps_is_refused():
    with pytest.raises(ValueError, match="other parts"):
        recorder.unpacked(packing.pack(recorded(LINEAR) | {"steps": []}), LINEAR)
