"""Real trainers are captured, and told of the known issues that they meet.

It needs the `megatron` extra: `ci/te-on-cpu 2.21.0 --card=h100 tests/clients`.
"""

import json
import os
import sys

import pytest

from support import ROOT, command, needs_newest_te
from te_conformance.cli import main
from te_conformance.store.known_issues import shipped

pytestmark = [
    needs_newest_te,
    pytest.mark.skipif(not os.getenv("SIMULATED_CARD"), reason="no card"),
]

DROPPED = "checkpoint-drops-scales-after-bf16-pass"
MEGATRON = """
import megatron_client as client
with client.one_process():
    model = client.llama({recipe!r}, **{options!r})
    trainer, batch = client.Trainer(model), torch.randint(96, (4, 17), device="cuda")
    for _ in range(2):
        trainer.step(batch)
    {then}
"""
EVALUATES_AND_RESUMES = """with torch.no_grad():
        model.eval()(batch[:2, :-1], None, None)
    with contextlib.suppress(RuntimeError):
        model.load_state_dict(model.state_dict())
"""
RECOMPUTE = {
    "recompute_granularity": "full",
    "recompute_method": "uniform",
    "recompute_num_layers": 1,
}
FUSED_ADAM = """
import transformer_engine.pytorch as te
with te.quantized_model_init():
    layer = te.Linear(32, 32, params_dtype=torch.bfloat16)
adam = te.optimizers.FusedAdam(layer.parameters(), master_weights=True)
for _ in range(2):
    with te.autocast():
        y = layer(torch.randn(16, 32, dtype=torch.bfloat16, device="cuda"))
    y.sum().backward()
    adam.step()
"""


@pytest.fixture
def told(tmp_path, capsys):
    def capture_and_ask(code, *options):
        """The exit status, what hits, and what each of the others depends on."""
        code = f"import simulated_gpu.plugin, te_stand_in.plugin, contextlib, torch\n{code}"
        paths = os.pathsep.join([str(ROOT / "tests/clients"), *sys.path])
        job = ("capture", "--out=job.json", *options, "--", sys.executable, "-c", code)
        done = command(tmp_path, *job, PYTHONPATH=paths)
        assert done.status == 0, done.output
        status = main(["known-issues", f"--model={tmp_path}/job.json", "--json"])
        answer = json.loads(capsys.readouterr().out)
        assert (answer["te"], answer["notices"]) == ("2.21.0", [])
        hits = {issue["id"] for issue in answer["issues"] if issue["job"] == "hits"}
        return status, hits, {i["id"]: i["if"] for i in answer["issues"] if i["if"]}

    return capture_and_ask


def test_accelerate_loses_its_scales_by_evaluating_before_it_saves(told):
    assert told("import accelerate_client; accelerate_client.main(3)")[:2] == (1, {DROPPED})


def test_a_job_that_first_evaluates_at_step_100_is_told_what_may_hit_then(told):
    status, hits, possible = told("import accelerate_client; accelerate_client.main(100)")
    assert (status, hits) == (0, set())
    assert possible[DROPPED] == ["you evaluate outside FP8 before saving"]


def test_megatron_under_delayed_scaling(told):
    job = MEGATRON.format(recipe="delayed", options=RECOMPUTE, then=EVALUATES_AND_RESUMES)
    met = {"recompute-updates-scales-repeatedly", "evaluation-amax-leaks-into-training"}
    assert told(job)[:2] == (1, {*met, "delayed-checkpoints-are-refused"})


def test_megatron_under_current_scaling_meets_none(told):
    status, hits, possible = told(MEGATRON.format(recipe="tensorwise", options={}, then=""))
    assert (status, hits, list(possible)) == (0, set(), ["clone-shares-scales"])


def test_fused_adam_on_fp8_parameters(told):
    assert told(FUSED_ADAM)[:2] == (1, {"fused-adam-leaves-stale-transpose"})


SMALL_JOBS = {
    *("fused-sgd-skips-bf16", "fused-sgd-restarts-momentum", "index-map-ignores-strides"),
    *("unfused-causal-mask-hides-early-keys", "layer-rope-ignores-gaps", "deepcopy-freezes-scales"),
    *("checkpoint-overlooks-ops", "ops-hooks-revive-stale-transpose", "checkpoint-keyword-tensors"),
    *("new-margin-is-ignored", "calibration-records-no-amax"),
    "graph-reads-transpose-from-before-master-cast",
}
BEFORE_THEIR_FIX = {
    *("cross-entropy-uses-first-token-gradient", "auxiliary-scores-lose-batch-axis"),
    *("fused-rope-backward-ignores-start-positions", "permutation-drops-gradient-of-probs"),
    "graphed-gradient-aliases-buffer",
}
ONE_AFTER_ANOTHER = """
import runpy, unittest.mock
for script in {scripts}:
    with contextlib.suppress(SystemExit), unittest.mock.patch.dict("os.environ"):
        runpy.run_path(script)
"""


def test_small_jobs_of_the_other_subjects(told, tmp_path, capsys):
    """The issues' scripts are such jobs. ci/known-issues captures each by itself."""
    scripts = [
        str(issue.script) for issue in shipped() if issue.id in SMALL_JOBS | BEFORE_THEIR_FIX
    ]
    assert told(ONE_AFTER_ANOTHER.format(scripts=scripts), "--steps=99")[1] >= SMALL_JOBS
    main(["known-issues", f"--model={tmp_path}/job.json", "--te=2.7.0", "--json"])
    found = json.loads(capsys.readouterr().out)["issues"]
    assert {issue["id"] for issue in found if issue["job"] == "hits"} >= BEFORE_THEIR_FIX
