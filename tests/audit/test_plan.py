"""A plan keeps its budget, spends it well, gives reasons and survives an editor."""

import itertools
import math
from functools import partial

import audited
import pytest
import torch
import torch.nn.functional as F
from audited import TINY_GPT, WIDTH, batches, chain, fresh, loss, on_each_target, plan_of
from torch import nn
from torch.utils.checkpoint import checkpoint

from te_conformance import spec
from te_conformance.audit import AuditError, Budget, Plan, make_plan, search, uniform_plan, verify
from te_conformance.store.files import BadFile
from te_conformance.workloads.language.gpt import GPT
from te_conformance.workloads.language.training import Trainer


def cheapest(harm, flops, spends):
    return search.cheapest(harm, flops, spends, dict.fromkeys(harm, "fp32"))


def on_output(limit):
    return Budget(on="output", limit=limit)


@on_each_target
def test_spares_the_planted_layers_and_holds_on_other_batches(target):
    fresh(target)
    model, data, _ = audited.planted()
    plan = make_plan(model, data, loss, on_output(0.03), target=target)
    assert {n for n, p in plan.precisions.items() if p != "fp8_current"} == {"layers.1", "layers.4"}
    assert "does not fit the budget" in plan.layers["layers.1"].reason
    assert verify(model, batches(seed=2), loss, plan, target=target).passed
    everywhere = uniform_plan(model, "fp8_current", plan.budget)
    assert not verify(model, batches(seed=2), loss, everywhere, target=target).passed


def test_tighter_budgets_get_wider_precisions():
    model, used = audited.Branches(), []
    for limit in (0.1, 0.01, 4e-4, 1e-7):
        plan = make_plan(model, batches(2), loss, on_output(limit))
        assert verify(model, batches(seed=2), loss, plan).passed
        assert all(choice.reason for choice in plan.layers.values())
        used.append(set(plan.precisions.values()))
    assert used[0] == {"fp8_current"}
    assert {"fp8_current", "bf16"} <= used[1]
    assert "fp16" in used[2]
    assert used[3] == {"fp32"}


def test_search_is_near_the_best_of_all_subsets():
    generator = torch.Generator().manual_seed(0)
    names = list("abcdefghij")
    harm = dict(zip(names, torch.rand(10, generator=generator).pow(3).tolist(), strict=True))
    flops = dict(zip(names, torch.randint(1, 9, (10,), generator=generator).tolist(), strict=True))
    options = {name: {"bf16": 0.0, "fp8_current": harm[name]} for name in names}
    subsets = [s for size in range(11) for s in itertools.combinations(names, size)]

    def total(of, subset):
        return sum(of[name] for name in subset)

    def in_fp8(precisions):
        return [name for name in names if precisions[name] == "fp8_current"]

    for limit in (0.01, 0.1, 0.5, 1.0):
        got = in_fp8(cheapest(options, flops, lambda p, x=limit: total(harm, in_fp8(p)) / x))
        best = max(total(flops, subset) for subset in subsets if total(harm, subset) <= limit)
        assert total(harm, got) <= limit
        assert total(flops, got) > best - max(flops.values())  # What a greedy knapsack promises.


@pytest.mark.parametrize("spends", [math.nan, math.inf, 1.01])
def test_search_ends_at_fp32_when_nothing_else_fits(spends):
    harm = {"a": {"bf16": 0.0, "fp8_current": 1.0}, "b": {"bf16": 1e-3, "fp8_current": math.inf}}
    got = cheapest(harm, {"a": 1, "b": 1}, lambda _: spends)
    assert got == {"a": "fp32", "b": "fp32"}


@pytest.mark.parametrize("power", [0.5, 1])
@pytest.mark.parametrize("limit", [0.01, 0.3, 0.9])
def test_search_spends_the_budget_of_a_large_model_in_few_trials(power, limit):
    drawn = torch.randn(500, generator=torch.Generator().manual_seed(0)).mul(2).exp()
    harm = {i: {"bf16": h / 256, "fp8_current": h} for i, h in enumerate(drawn.tolist())}
    tried = []

    def spends(precisions):
        tried.append(precisions)
        total = sum(harm[name].get(p, 0) for name, p in precisions.items())
        return (total / drawn.sum().item()) ** power / limit

    got = cheapest(harm, dict.fromkeys(harm, 1), spends)
    assert len(tried) <= 6
    mildest_left = min((n for n in got if got[n] != "fp8_current"), key=lambda n: drawn[n])
    assert spends(got) <= 1
    assert spends(got | {mildest_left: "fp8_current"}) > search.CLOSE


def test_a_layer_whose_harm_has_no_gradient_is_not_taken_for_harmless():
    def routed(model, x):
        choice = model["router"](x).argmax(-1, keepdim=True)
        return F.mse_loss(model["expert"](x) * choice, x)

    model = nn.ModuleDict({"router": chain(1)[0], "expert": chain(1)[0]})
    plan = make_plan(model, batches(), routed, Budget(limit=0.5))
    assert plan.precisions == {"router": "bf16", "expert": "fp8_current"}
    assert "no gradient reaches it" in plan.layers["router"].reason


def test_an_illegal_shape_is_a_reason():
    model = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, 24), nn.Linear(24, WIDTH))
    plan = make_plan(model, batches(), loss, Budget(limit=0.5))
    assert plan.precisions == {"0": "fp8_current", "1": "bf16", "2": "bf16"}
    assert "24 x 64, and FP8 GEMMs need multiples of 16" in plan.layers["1"].reason


def test_gradient_outliers_rule_out_fp8_though_the_budget_cannot_see_them():
    def lopsided(model, x):
        y = model(x)
        return y.square().mean() + 1e9 * y[0, 0].square()

    plan = make_plan(chain(1), batches(), lopsided, on_output(0.5))
    assert plan.precisions == {"0": "bf16"}
    assert plan.layers["0"].reason.startswith("not FP8: outliers (gradient")


@on_each_target
def test_delayed_scaling_goes_only_where_it_is_safe(target):
    fresh(target)
    model, options = audited.Branches(tiny=[2], count=3), {"target": target, "scaling": "delayed"}
    plan = make_plan(model, batches(), loss, **options)
    assert list(plan.precisions.values()) == ["fp8_delayed", "fp8_delayed", "fp8_current"]
    assert "not delayed scaling: tiny gradient" in plan.layers["layers.2"].reason
    assert verify(model, batches(seed=2), loss, plan, target=target).passed
    moving = make_plan(model, [x * 3**i for i, x in enumerate(batches())], loss, **options)
    assert set(moving.precisions.values()) == {"fp8_current"}


@on_each_target
@pytest.mark.parametrize("scaling", ["current", "delayed"])
def test_plans_a_model_of_fused_modules(target, scaling):
    trainer = Trainer(model := GPT(fresh(target), TINY_GPT, spec.BF16, seed=0))
    data = [trainer.batch() for _ in range(4)]
    plan = make_plan(model, data[:2], GPT.loss, on_output(0.025), scaling=scaling)
    verification = verify(model, data[2:], GPT.loss, plan)
    assert verification.passed
    assert 0 < verification.fp8_share < 1


def test_planning_leaves_the_model_as_it_was():
    model = nn.Sequential(chain(2), nn.BatchNorm1d(WIDTH), nn.Dropout(0.5))
    model[0][0].requires_grad_(False)
    state = {name: x.clone() for name, x in model.state_dict().items()}
    random_state = torch.get_rng_state()
    plan = make_plan(model, iter(batches()), loss, on_output(0.2))
    assert set(plan.precisions.values()) == {"fp8_current"}  # Dropout's noise is not FP8's error.
    assert all(torch.equal(x, state[name]) for name, x in model.state_dict().items())
    assert all(p.grad is None for p in model.parameters())
    assert torch.equal(torch.get_rng_state(), random_state)
    assert not audited.hooks_of(model)


@pytest.mark.parametrize(
    ("data", "function", "message"),
    [
        ([], loss, "no batches"),
        (batches(), lambda model, x: model(x), r"one element; it gave shape \(64, 64\)"),
        (batches(), lambda model, x: loss(model, x).item(), "it gave <class 'float'>"),
        (batches(), lambda model, x: loss(model, x) * 0, "the loss is 0"),
        (batches(), lambda model, x: loss(model, x).detach(), "no gradient leads from the loss"),
        (batches(), lambda model, x: x.sum(), "called no layer"),
    ],
)
@pytest.mark.filterwarnings("ignore:no layer was seen")
def test_bad_input_is_named(data, function, message):
    with pytest.raises(AuditError, match=message):
        make_plan(chain(), data, function)


def test_a_plan_loads_after_an_editor_has_saved_it(tmp_path):
    plan, path = plan_of({"blöck.0": "fp8_current", "b": "fp16"}), tmp_path / "plan.json"
    plan.save(path)
    path.write_bytes(path.read_text().replace("\n", "\r\n").encode("utf-8-sig"))
    assert Plan.load(path) == plan


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("fp16", "fp12", "layers > b > precision: Input should be 'fp8_current'"),
        ('"version": 1', '"version": 3', "its format is version 3"),
        ('"b"', '"a"', "the key 'a' appears twice"),
        ("0.01", "-1", "budget > limit"),
        ("reason", "reasn", "layers > a > reasn"),
    ],
)
def test_a_bad_edit_is_named(tmp_path, old, new, message):
    plan_of({"a": "bf16", "b": "fp16"}).save(path := tmp_path / "plan.json")
    path.write_text(path.read_text().replace(old, new))
    with pytest.raises(BadFile, match=message):
        Plan.load(path)


@on_each_target
@pytest.mark.parametrize("setting", ["autocast", "recompute", "bf16 weights", "frozen"])
def test_plans_in_usual_training_setups(target, setting):
    mlp = audited.module_of(fresh(target), spec.LayerNormMLP(WIDTH, 128))
    attention = nn.TransformerEncoderLayer(WIDTH, 2, 128)
    dtype = torch.bfloat16 if setting == "bf16 weights" else torch.float32
    model = nn.Sequential(mlp, attention).to(dtype).requires_grad_(setting != "frozen")

    def usual_loss(model, x):
        forward = partial(checkpoint, model, use_reentrant=False)
        with torch.autocast("cpu", enabled=setting == "autocast"):
            return loss(forward if setting == "recompute" else model, x.to(dtype))

    plan = make_plan(model, batches(2, rows=40), usual_loss, Budget(limit=0.05), target=target)
    # torch's attention uses its output layer's weight without calling the layer.
    assert plan.precisions == dict.fromkeys(["0", "1.linear1", "1.linear2"], "fp8_current")
    assert verify(model, batches(2, seed=2), usual_loss, plan, target=target).passed
