"""The guard acts on a shock and on nothing else, alike on all ranks and after a resume."""

import io
import math
from statistics import fmean

import audited
import guarded_ranks
import pytest
import torch
from audited import (
    TINY_GPT,
    WIDTH,
    batches,
    chain,
    fresh,
    loss,
    module_of,
    needs_te,
    on_each_target,
    plan_of,
)

from te_conformance import spec
from te_conformance.audit import AuditError, Guard, uniform_plan
from te_conformance.audit.hysteresis import LayerState, LossTrend
from te_conformance.workloads.distributed.ranks import Ranks

SHOCK_STEP = 15


def shocked(count, at):
    return [x * (1e6 if step in at else 1) for step, x in enumerate(batches(count))]


def run(model, guard, data):
    results = []
    for x in data:
        model.zero_grad()
        (value := loss(model, x)).backward()
        guard.step(value)
        results.append(
            (value.item(), *(p.grad.norm().item() for p in model.parameters() if p.numel()))
        )
    return results


def guarded(model, target="torch", **options):
    return Guard(model, uniform_plan(model, "fp8_delayed"), target=target, **options)


@pytest.mark.parametrize(
    ("target", "seed"), [*(("torch", s) for s in range(5)), pytest.param("te", 0, marks=needs_te)]
)
def test_recovers_from_a_shock_and_is_idle_without_one(target, seed):
    def train(**options):
        losses, guard = audited.example("range_shock").train(
            fresh(target), TINY_GPT, seed, **options
        )
        return fmean(losses[SHOCK_STEP + 1 :]), guard

    calm, idle = train(guarded=True)
    plain, _ = train(guarded=False, shock_step=SHOCK_STEP)
    recovered, busy = train(guarded=True, shock_step=SHOCK_STEP)
    assert idle.changes == []
    assert plain > calm
    assert recovered - calm < (plain - calm) / 2  # It undoes most of the damage.
    assert busy.changes[0].step == SHOCK_STEP
    assert set(busy.precisions.values()) == {"fp8_delayed"}


@on_each_target
def test_logs_each_switch_and_comes_back_with_a_scale_that_fits(target, caplog):
    fresh(target)
    with guarded(model := chain(1), target, patience=3) as guard:
        run(model, guard, shocked(14, at=[2]))
    up, down = guard.changes
    assert (up.step, up.after, down.step, down.after) == (2, "bf16", 6, "fp8_delayed")
    assert caplog.messages == [str(up), str(down)]
    assert str(up).startswith("step 2: 0 from fp8_delayed to bf16: stale scale (input")
    assert 0.5 < guard.watch.layers["0"].readings["input"][7].reach < 2
    assert not audited.hooks_of(model)


@pytest.mark.filterwarnings("ignore:no layer was seen")
def test_a_bad_loss_raises_every_layer_one_level():
    plan = plan_of({"0": "fp8_current", "2": "fp16", "4": "fp32"})
    with Guard(chain(), plan) as guard:
        assert {change.cause for change in guard.step(math.nan)} == {"the loss is not finite"}
        assert guard.precisions == {"0": "bf16", "2": "fp32", "4": "fp32"}


def test_a_loss_spike_stands_out_from_noise():
    trend = LossTrend()
    assert not any(trend.observe(2 + step % 3 * 0.2) for step in range(50))
    assert trend.observe(9.0) == "the loss jumped from 2.2 to 9"
    assert not trend.observe(2.5)


def test_a_layer_that_relapses_waits_twice_as_long():
    state, bad = LayerState(), {0, 2, 7}
    steps = [s for s in range(20) if state.observe("bad" if s in bad else None, {}, patience=3)]
    assert steps == [0, 5, 7, 13]


@on_each_target
@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("stop", [0, 2, 5, 10], ids=["unused", "before", "raised", "lowered"])
@pytest.mark.filterwarnings("ignore:no layer was seen")
def test_resumes_bit_for_bit(target, fused, stop):
    def start():
        made = fresh(target)
        model = module_of(made, spec.LayerNormMLP(WIDTH, 128)) if fused else chain(2)
        return model, guarded(model, target, patience=3)

    def losses(model, guard, steps):
        results = []
        for step in steps:
            results += run(model, guard, [data[step]])
            if step == 3:
                guard.step(math.inf)
        return results

    data = batches(12)
    model, whole = start()
    wanted = losses(model, whole, range(12))
    model, first = start()
    got = losses(model, first, range(stop))
    torch.save(first.state_dict(), file := io.BytesIO())
    model, second = start()
    second.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    assert got + losses(model, second, range(stop, 12)) == wanted
    assert second.changes == whole.changes != []


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        ({"version": 2}, "of version 1, got 2"),
        ({"plan": {"0": "bf16"}}, "another plan: '0' differs"),
        ({"layers": {}}, "damaged"),
    ],
)
def test_refuses_a_state_that_is_not_its_own(edit, message):
    with guarded(chain(1)) as guard, pytest.raises(AuditError, match=message):
        guard.load_state_dict(guard.state_dict() | edit)


def test_ranks_decide_alike_when_only_one_sees_the_shock():
    ranks = Ranks("cpu")
    try:
        for precision in ("fp8_current", "fp8_delayed"):
            first, second = ranks.run(guarded_ranks.shock_on_second_rank, "torch", precision)
            assert torch.equal(first["raised"], second["raised"])
            assert first["raised"][:, 0].tolist() == [0, 0, 1, 1, 1, 1, 0, 0, 0]
    finally:
        ranks.close()
