"""For a job, each issue hits, may hit, or does not. tests/clients has real captures."""

from dataclasses import replace

import pytest

from support import ROOT
from te_conformance.known_issues import answers
from te_conformance.known_issues.jobs import Job
from te_conformance.known_issues.stacks import Stack
from te_conformance.spec.grid import Row
from te_conformance.spec.options import GEMMS
from te_conformance.store import configs
from te_conformance.store.known_issues import Issue, Match, shipped, within
from te_conformance.store.models import FORMAT, Model

H100 = Stack("2.21.0", "2.13.0", "9.0", cublas="13.1")
ADAM = "fused-adam-leaves-stale-transpose"
DROPPED = "checkpoint-drops-scales-after-bf16-pass"


def exposures(model, stack=H100, issues=None):
    found = answers.of_a_job(issues or shipped(), Job(model), stack, None)
    return {answer.issue.id: str(answer.exposure) for answer in found}


def captured(recipe, *words, of="Linear", whole=True):
    observed = {"whole": whole, "uses": [{"of": of, "recipe": recipe, "words": words}]}
    return Model(format=FORMAT, version=2, name="ours", layers=[], observed=observed)


def written(module, recipe, *options):
    layer = {"name": "up", "module": module, "in_features": 128, "out_features": 128, "tokens": 128}
    layer |= {"recipe": recipe, "options": dict.fromkeys(options, True)}
    return Model(format=FORMAT, version=1, name="ours", layers=[layer])


def test_what_a_capture_did_not_see_may_hit():
    assert exposures(captured("delayed"))[DROPPED] == (
        "may hit if you evaluate outside FP8 before saving"
    )
    assert exposures(captured("delayed", "state_dict:after_unquantized"))[DROPPED] == "hits"


@pytest.mark.parametrize("recipe", ["bf16", "current", "block_scaling"])
def test_only_what_the_modules_and_the_recipe_allow_may_hit(recipe):
    assert exposures(captured(recipe)) == {}


@pytest.mark.parametrize(
    ("capability", "state"),
    [("9.0", "hits"), ("10.0", None), (None, "may hit if the GPU's compute capability is")],
)
def test_the_gpu_counts(capability, state):
    job = captured("delayed", "quantized_model_init", "FusedAdam")
    found = exposures(job, replace(H100, capability=capability)).get(ADAM)
    assert found.startswith(state) if state else found is None


def test_what_version_1_cannot_tell_may_hit():
    found = exposures(written("Linear", "delayed", "quantized_model_init"))
    assert found[ADAM] == "may hit if FusedAdam updates its quantized parameters directly"
    assert found["fused-sgd-skips-bf16"].startswith("may hit if the job calls FusedSGD")
    assert [name for name in found if name.startswith(("ops-", "mlp-", "delayed-wgrad"))] == []


def test_calls_that_were_not_seen_leave_everything_open():
    assert "delayed-wgrad-overwrites" in exposures(captured("bf16", whole=False))


@pytest.mark.parametrize(
    ("other_gap", "stays_open"),
    [
        ("GEMMs outside TE, and communication", False),
        ("calls of ops.Sequential inside torch.compile", True),
        ("calls that could not be read: KeyError()", True),
    ],
)
def test_a_named_gap_narrows_no_other(other_gap, stays_open):
    gaps = ["calls of apply_rotary_pos_emb inside torch.compile", other_gap]
    model = captured("bf16", whole=False).model_copy(update={"not_covered": gaps})
    assert ("ops-linear-without-bias-does-not-load" in exposures(model)) == stays_open


def test_a_config_is_hit_by_nothing_and_says_nothing_of_training():
    found = exposures(configs.load(ROOT / "tests/model/configs/llama3-8b.json"))
    assert "hits" not in found.values()
    assert "recompute-around-autocast-freezes-scales" in found
    assert not {"frozen-weight-loses-bias-gradient", "index-map-ignores-strides"} & found.keys()


def test_a_layer_that_is_an_issues_own_example_is_hit():
    missed = []
    for issue in (i for i in shipped() if i.example and not i.example.startswith("test_")):
        if (row := Row.parse(issue.example)).module in GEMMS:
            model = written(row.module, None if row.recipe == "bf16" else row.recipe, *row.options)
            releases = [f"2.{minor}" for minor in range(1, 22) if within(issue.te, f"2.{minor}")]
            stacks = [Stack(te, "2.13", cc) for te in releases for cc in ("9.0", "10.0", "12.0")]
            states = {exposures(model, stack, [issue]).get(issue.id) for stack in stacks}
            depends = any(job.depends for job in issue.job) and states != {None}
            missed += [issue.id] * ("hits" not in states and not depends)
    assert missed == []


def test_a_sites_entry_is_judged_by_its_matches():
    rows = Issue(id="rows", title="a", match=[Match(recipes=["current"], options=["checkpoint"])])
    named = Issue(id="named", title="b", match=[Match(check="test_x")])
    found = exposures(captured("current", "checkpoint"), issues=[rows, named])
    assert (found["rows"], found["named"][:7]) == ("hits", "may hit")
