"""A watch tells the truth about each operand, and leaves no trace."""

import gc
from contextlib import nullcontext

import audited
import pytest
import torch
from audited import (
    TINY_GPT,
    WIDTH,
    batches,
    chain,
    fresh,
    kinds,
    loss,
    module_of,
    needs_te,
    on_each_target,
)
from torch import nn
from torch.utils.checkpoint import checkpoint

from te_conformance import spec
from te_conformance.audit import AuditError, Watch, apply, readings, uniform_plan, watching
from te_conformance.reference import formats, scaling
from te_conformance.workloads.language.gpt import GPT
from te_conformance.workloads.language.training import Trainer


def watched(model, data, region=nullcontext, **options):
    with Watch(model, **options) as watch:
        for x in data:
            with region():
                value = loss(model, x)
            value.backward()
            watch.step()
    return watch


@pytest.mark.parametrize("seed", range(3))
def test_names_exactly_the_planted_layers(seed):
    model = audited.Branches(outliers=[1, 4], tiny=[2], seed=seed)
    assert kinds(watched(model, batches(seed=seed)).layers) == {
        "layers.1": {("outliers", "input")},
        "layers.2": {("tiny gradient", "gradient")},
        "layers.4": {("outliers", "input")},
    }
    assert kinds(watched(audited.Branches(seed=seed), batches(seed=seed)).layers) == {}


@pytest.mark.parametrize("scale", [2e-3, 100.0, 400.0])
def test_sampled_figures_are_near_those_of_the_whole_tensor(scale):
    x = torch.randn(256, 512, generator=torch.Generator().manual_seed(0))
    [got] = readings.read([readings.sample(x, torch.tensor(scale))], ["E4M3"], step=0)
    cast = scaling.quantize(x, formats.E4M3, scale)
    within = 4 * 0.5 / readings.SAMPLED**0.5  # Four standard errors of a share.
    assert got.amax == scaling.amax(x)
    assert got.flushed == pytest.approx((cast == 0).float().mean().item(), abs=within)
    assert got.saturated == pytest.approx((x.abs() * scale > 448).float().mean().item(), abs=within)
    assert got.error == pytest.approx(((cast - x).norm() / x.norm()).item(), rel=0.1)


@on_each_target
@pytest.mark.parametrize(
    "described",
    [
        spec.Linear(WIDTH, WIDTH),
        spec.LayerNormLinear(WIDTH, WIDTH, norm="RMSNorm", zero_centered_gamma=True),
        spec.LayerNormMLP(WIDTH, 128),
        spec.LayerNormMLP(WIDTH, 128, bias="off", activation="swiglu"),
    ],
)
def test_amaxes_are_those_that_the_target_records(target, described):
    target = fresh(target)
    model = module_of(target, described)
    watch = watched(model, batches(3), lambda: target.autocast(spec.DELAYED.recipe))
    got = {operand: history[-1].amax for operand, history in watch.layers[""].readings.items()}
    wanted = {name: s.history[-1].item() for name, s in target.scaling_state(model).items()}
    assert got == pytest.approx(wanted, rel=0.15)  # Its inner operands have been through FP8.
    assert kinds(watch.layers) == {}


@on_each_target
@pytest.mark.parametrize("recipe", [None, spec.CURRENT.recipe, spec.DELAYED.recipe])
def test_an_fp8_region_does_not_reach_a_plain_linear(target, recipe):
    target = fresh(target)
    model = nn.Sequential(module_of(target, spec.Linear(WIDTH, WIDTH)), nn.Linear(WIDTH, WIDTH))
    watch = watched(model, batches(1), lambda: target.autocast(recipe))
    assert [record.ran_fp8 for record in watch.layers.values()] == [recipe is not None, False]
    assert watch.fp8_share == (0.5 if recipe else 0)


def test_sees_fp8_in_torchao():
    float8 = pytest.importorskip("torchao.float8")
    model = float8.convert_to_float8_training(chain(2), module_filter_fn=lambda _, n: n == "2")
    assert [record.ran_fp8 for record in watched(model, batches(1)).layers.values()] == [0, 1]


@on_each_target
@pytest.mark.parametrize(("factor", "kind"), [(1e3, "stale scale"), (1e-6, "collapsed scale")])
def test_finds_a_scale_that_no_longer_fits(target, factor, kind):
    target, data = fresh(target), batches(3)
    model = module_of(target, spec.Linear(WIDTH, WIDTH))
    data[2] = data[2] * factor
    record = watched(model, data, lambda: target.autocast(spec.DELAYED.recipe)).layers[""]
    assert [f.kind for f in record.findings if f.operand == "input"] == [kind]
    last = record.readings["input"][-1]
    assert (last.saturated if factor > 1 else last.flushed) > 0.9


@on_each_target
def test_finds_scales_that_never_move(target):
    target = fresh(target)
    model = module_of(target, spec.Linear(WIDTH, WIDTH))
    with Watch(model) as watch, torch.no_grad():
        for x in batches(3):
            with target.autocast(spec.DELAYED.recipe):
                model(x)
            watch.step()
    assert ("stale scale", "input") in kinds(watch.layers)[""]


@on_each_target
def test_changes_no_result_and_leaves_no_hook(target):
    def train(watching):
        trainer = Trainer(model := GPT(fresh(target), TINY_GPT, spec.DELAYED, seed=0))
        torch.manual_seed(0)
        with Watch(model) if watching else nullcontext() as watch:
            for _ in range(3):
                trainer.step(trainer.batch())
                if watch:
                    watch.step()
        assert not audited.hooks_of(model)
        return [*model.parameters(), torch.rand(1)]

    assert all(map(torch.equal, train(True), train(False)))


def test_an_interrupt_leaves_nothing_behind():
    def interrupt(*_):
        raise KeyboardInterrupt

    model = chain()
    model[2].forward = interrupt
    with pytest.raises(KeyboardInterrupt):
        watched(model, batches(1))
    assert not audited.hooks_of(model)
    assert not torch.overrides.has_torch_function([torch.ones(1)])


def test_samples_only_every_nth_step():
    model = chain()
    watch = watched(model, batches(7), every=3)
    assert [reading.step for reading in watch.layers["0"].readings["gradient"]] == [0, 3, 6]
    with Watch(model, every=3) as watch:
        model(batches(1)[0])
        watch.step()
        assert not audited.hooks_of(model)


@pytest.mark.parametrize("stepping", [True, False])
def test_memory_stays_flat(monkeypatch, stepping):
    def held_after(steps):
        for x in batches(steps):
            loss(model, x).backward()
            if stepping:
                watch.step()
        while gc.collect():  # Earlier tests' garbage goes in several rounds.
            pass
        return sum(type(o) in (torch.Tensor, readings.Reading) for o in gc.get_objects())

    monkeypatch.setattr(watching, "KEPT", 4)
    with Watch(model := chain()) as watch:
        assert held_after(5) == held_after(15)


def test_waits_for_the_device_once_a_step(monkeypatch):
    waits = []
    for name in ("item", "tolist", "cpu", "numpy", "nonzero", "__bool__", "__float__", "__int__"):
        original = getattr(torch.Tensor, name)
        monkeypatch.setattr(torch.Tensor, name, lambda x, f=original: waits.append(f) or f(x))
    model = chain(5)
    with apply(model, uniform_plan(model, "fp8_delayed"), target="torch"):
        watched(model, batches(4), every=2)
    assert len(waits) == 2


def test_gradients_arrive_through_views_changed_in_place_and_recomputation():
    model, x = chain(), batches(1)[0].view(4, 16, WIDTH)
    plain = watched(model, [x]).layers["0"].readings["gradient"][0]
    with Watch(model) as watch:
        loss(lambda x: checkpoint(model, x, use_reentrant=False), x).backward()
    assert watch.layers["0"].readings["gradient"][0] == plain


def test_keeps_the_worst_of_a_steps_microbatches():
    with Watch(model := chain(1)) as watch:
        for factor in (1, float("nan"), 2):
            model[0](input=batches(1)[0] * factor)
        model(torch.zeros(0, WIDTH))
    assert kinds(watch.layers) == {"0": {("not finite", "input")}}


@needs_te
def test_watches_weights_that_are_stored_in_fp8():
    target, weight = fresh("te"), torch.randn(WIDTH, WIDTH)
    recipe = spec.DELAYED.recipe
    model = target.build(spec.Linear(WIDTH, WIDTH, "off"), {"weight": weight}, stored_as=recipe)
    watch = watched(model, batches(1), lambda: target.autocast(recipe))
    assert watch.layers[""].readings["weight"][0].amax == pytest.approx(scaling.amax(weight), 0.07)


def test_refuses_what_it_cannot_watch():
    with pytest.raises(AuditError, match="ReLU has no linear layer"):
        Watch(nn.ReLU())
    with pytest.raises(AuditError, match="a positive integer, not 0"):
        Watch(chain(), every=0)


@on_each_target
def test_training_goes_on_after_watching_inference(target):
    model = module_of(fresh(target), spec.LayerNormMLP(WIDTH, 128))
    with Watch(model) as watch:
        with torch.inference_mode():
            model(batches(1, rows=48)[0])
        loss(model, batches(1, rows=48)[0]).backward()
    assert (watch.layers[""].calls, len(watch.layers[""].readings)) == (2, 6)
