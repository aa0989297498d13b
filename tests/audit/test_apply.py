"""An applied plan runs each layer as it says, and changes nothing else."""

import warnings

import pytest
import torch
from audited import TINY_GPT, WIDTH, batches, chain, fresh, loss, needs_te, on_each_target, plan_of
from torch import nn

from te_conformance import spec
from te_conformance.audit import AuditError, Watch, apply, uniform_plan, verify
from te_conformance.reference import formats, scaling
from te_conformance.workloads.language.gpt import GPT
from te_conformance.workloads.language.training import Trainer


def distance(got, wanted):
    return ((got - wanted).norm() / wanted.norm()).item()


def quantized(x, format=formats.E4M3):
    x = x.detach().bfloat16()
    return scaling.quantize(x, format, scaling.scale_for(scaling.amax(x), format))


@on_each_target
@pytest.mark.parametrize("precision", ["fp8_current", "fp8_delayed"])
@pytest.mark.parametrize("shape", [(64,), (3, 7), ()], ids=["whole", "padded", "one row"])
def test_fp8_matches_the_reference_forward_and_backward(target, precision, shape):
    fresh(target)
    torch.manual_seed(0)
    layer, dy = nn.Linear(WIDTH, 32), torch.randn(*shape, 32)
    x = torch.randn(*shape, WIDTH, requires_grad=True)
    with apply(layer, plan_of({"": precision}), target=target):
        for _ in range(2):  # The first sets the delayed scales.
            dx, dw = torch.autograd.grad(y := layer(x), [x, layer.weight], dy)
    x8, w8, dy8 = quantized(x), quantized(layer.weight), quantized(dy, formats.E5M2)
    rounding = 2**-8  # Of BF16 results. Without FP8 they would be ten times as far.
    assert (y.dtype, y.shape) == (torch.float32, dy.shape)
    assert distance(y, x8 @ w8.T + layer.bias) < rounding
    assert distance(dx, dy8 @ w8) < rounding
    assert distance(dw, dy8.view(-1, 32).T @ x8.view(-1, WIDTH)) < rounding


@pytest.mark.parametrize(
    ("precision", "low", "high"),
    [("bf16", 2**-10, 2**-7), ("fp16", 2**-13, 2**-10), ("fp32", 0, 0)],
)
def test_wider_precisions_round_as_their_formats_do(precision, low, high):
    model, x = chain(1), batches(1)[0]
    with apply(model, plan_of({"0": precision})):
        y = model(x)
    assert low <= distance(y, model(x)) <= high


@on_each_target
def test_names_checkpoints_and_random_state_stay(target):
    fresh(target)
    model, x = chain(), batches(1)[0]
    before, parameters, y = model.state_dict(), dict(model.named_parameters()), model(x)
    random_state = torch.get_rng_state()
    with apply(model, uniform_plan(model, "fp8_delayed"), target=target):
        loss(model, x).backward()
        assert model.state_dict().keys() == before.keys()
        assert all(p is parameters[n] and p.grad.any() for n, p in model.named_parameters())
        model.load_state_dict(before)
        with torch.autocast("cpu", torch.bfloat16):
            assert model(x).dtype == torch.bfloat16
        assert model(x[:0]).shape == (0, WIDTH)
    assert torch.equal(model(x), y)
    assert torch.equal(torch.get_rng_state(), random_state)


@on_each_target
def test_a_plan_overrides_the_models_own_fp8_region(target):
    trainer = Trainer(model := GPT(fresh(target), TINY_GPT, spec.DELAYED, seed=0))
    names = list(uniform_plan(model, "bf16").layers)
    plan = plan_of(dict(zip(names, ["fp32", "fp8_delayed", "bf16"], strict=True)))
    keys = model.state_dict().keys()
    with apply(model, plan), Watch(model) as watch:
        losses = [trainer.step(trainer.batch()) for _ in range(8)]
        assert model.state_dict().keys() == keys
    assert [record.ran_fp8 for record in watch.layers.values()] == [False, True, False]
    assert losses[-1] < losses[0]


@needs_te
def test_tes_delayed_scales_move_again_after_current_scaling():
    target = fresh("te")
    trainer = Trainer(model := GPT(target, TINY_GPT, spec.DELAYED, seed=0))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # TE says that the recipe has changed.
        trainer.step(trainer.batch())
        with apply(model, uniform_plan(model, "fp8_current")):
            trainer.step(trainer.batch())
        trainer.step(trainer.batch())
    scales = [state.scale.item() for state in target.scaling_state(model).values()]
    assert len(scales) == 12
    assert 1 not in scales


@on_each_target
def test_hugging_faces_conv1d(target):
    fresh(target)
    layer = pytest.importorskip("transformers.pytorch_utils").Conv1D(32, WIDTH)
    x = batches(1)[0]
    with apply(layer, plan_of({"": "fp8_current"}), target=target), Watch(layer) as watch:
        (y := layer(x)).sum().backward()
    assert distance(y, quantized(x) @ quantized(layer.weight)) < 2**-8
    assert layer.weight.grad.shape == (WIDTH, 32)
    assert watch.layers[""].ran_fp8


class Adapted(nn.Linear):
    def forward(self, x):
        return super().forward(x) + x


@pytest.mark.parametrize(
    ("name", "target", "message"),
    [
        ("frist", None, "names 'frist', but the model has no such layer; the nearest is 'first'"),
        ("odd", None, "'odd' cannot run in fp8_current: its weight is 10 x 64"),
        ("own", None, "Adapted has a forward of its own"),
        ("first", "torchao", "the target is 'te' or 'torch'"),
    ],
)
def test_a_plan_that_cannot_run_changes_nothing(name, target, message):
    layers = {"first": nn.Linear(64, 64), "odd": nn.Linear(64, 10), "own": Adapted(64, 64)}
    with pytest.raises(AuditError, match=message):
        apply(nn.ModuleDict(layers), plan_of({"first": "bf16", name: "fp8_current"}), target=target)
    assert "forward" not in vars(layers["first"])


def test_verify_fails_over_budget_and_where_fp8_did_not_run():
    model, precisions = chain(), {"0": "fp8_current", "2": "bf16"}
    loose, tight = (plan_of(precisions, on="output", limit=limit) for limit in (0.1, 1e-3))
    assert verify(model, batches(), loss, loose).passed
    assert not verify(model, batches(), loss, tight).passed
    assert verify(model, batches(), loss, loose, as_is=True).astray == ["0"]
    with apply(model, uniform_plan(model, "fp8_current")):
        assert verify(model, batches(), loss, loose, as_is=True).astray == ["2"]
        assert verify(model, batches(), loss, loose, as_is=True).fp8_share == 1
