"""Block scaling and MXFP8."""

import pytest
import torch
from audited import fresh, kinds, loss, module_of, on_each_target, plan_of
from torch import nn

from te_conformance import spec
from te_conformance.audit import (
    AuditError,
    Budget,
    Guard,
    Watch,
    apply,
    make_plan,
    uniform_plan,
    verify,
)

WIDTH = 256
in_blocks = pytest.mark.parametrize("recipe", ["block_scaling", "mxfp8"])


def rows(seed=0, outlier=1e6):
    """One value is far larger than the rest."""
    x = torch.randn(1024, WIDTH, generator=torch.Generator().manual_seed(seed))
    x[7, 0] = outlier
    return x


def blind_to_the_outlier():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH))
    model[0].weight.data[:, 0] = 0
    return model


def size_of_output(model, x):
    return model(x).square().mean()


@on_each_target
@pytest.mark.parametrize("recipe", ["current", "block_scaling", "mxfp8"])
def test_readings_follow_the_recipe_that_runs(target, recipe):
    target, recipe = fresh(target), spec.PRECISIONS[spec.FP8_BY_RECIPE[recipe]].recipe
    model, x = module_of(target, spec.Linear(WIDTH, WIDTH)), rows()
    with Watch(model) as watch:
        with target.autocast(recipe):
            value = size_of_output(model, x)
        value.backward()
    record = watch.layers[""]
    assert record.ran_fp8
    assert record.readings["gradient"][0].format == recipe.format_of("gradient")
    assert (("outliers", "input") in kinds(watch.layers).get("", ())) == (not recipe.blocks)


@in_blocks
@pytest.mark.parametrize("operand", ["input", "weight"])
def test_a_reading_agrees_with_the_targets_cast(recipe, operand):
    """Scales vary so much that the size of a block decides what is flushed."""
    torch.manual_seed(0)
    model, described = nn.Linear(WIDTH, WIDTH), spec.Recipe(recipe, "E4M3")
    x = model.weight.data = torch.randn(WIDTH, WIDTH) * (4 * torch.randn(WIDTH, WIDTH)).exp()
    with Watch(model, scaling=recipe) as watch:
        model(x)
    cast, _ = fresh("torch").cast_blocks(x, described, operand)
    flushed = (cast.elements == 0).float().mean().item()
    assert watch.layers[""].readings[operand][0].flushed == pytest.approx(flushed, abs=0.025)


@on_each_target
def test_a_layer_with_outliers_gets_a_finer_recipe_before_bf16(target):
    model, budget = blind_to_the_outlier(), Budget(on="output", limit=0.12)
    plan = make_plan(model, [rows()], size_of_output, budget, target=target)
    assert plan.precisions == {"0": "block_scaling", "1": "fp8_current"}
    got = verify(model, [rows(seed=1)], size_of_output, plan, target=target)
    assert (got.passed, got.fp8_share) == (True, 1)


def test_a_trainer_without_block_scaling_gets_bf16_instead():
    model, budget = blind_to_the_outlier(), Budget(on="output", limit=0.12)
    plan = make_plan(model, [rows()], size_of_output, budget, target="torch", trainers=["torchao"])
    assert plan.precisions == {"0": "bf16", "1": "fp8_current"}


@in_blocks
def test_a_block_recipe_can_be_that_of_the_whole_plan(recipe):
    budget = Budget(on="output", limit=0.12)
    model, x = blind_to_the_outlier(), rows(outlier=1)[:50]
    plan = make_plan(model, [x], loss, budget, target="torch", scaling=recipe)
    assert set(plan.precisions.values()) == {recipe}


@in_blocks
def test_the_guard_leaves_outliers_that_the_recipe_confines(recipe):
    model = blind_to_the_outlier()
    with Guard(model, plan_of({"0": recipe}), target="torch") as guard:
        assert guard.step(size_of_output(model, rows())) == []


def test_mxfp8_needs_multiples_of_32():
    model = nn.Linear(48, 64)
    assert uniform_plan(model, "mxfp8").precisions == {"": "bf16"}
    with pytest.raises(AuditError, match="MXFP8 GEMMs need multiples of 32"):
        apply(model, plan_of({"": "mxfp8"}))
