"""Known issues excuse their own bugs, while those are there, and nothing else.

They need `ci/te-on-cpu 2.21.0 tests/on_te`.
"""

import json
from contextlib import closing

import pytest
import torch

from simulated_gpu.cards import CARD
from support import needs_newest_te
from te_conformance.known_issues.excuses import Excuses
from te_conformance.known_issues.running import Scripts
from te_conformance.known_issues.stacks import Stack
from te_conformance.spec.grid import Row
from te_conformance.store.known_issues import shipped
from te_conformance.store.unsupported import Unsupported
from te_conformance.targets.te import TeTarget
from te_conformance.workloads.grid.blocks import Block
from te_conformance.workloads.grid.search import Search

pytestmark = [needs_newest_te, pytest.mark.filterwarnings("ignore")]

OVERWRITES = "delayed-wgrad-overwrites"
ADD_INSTEAD = (
    "module/base.py",
    r"(?m)^( +weight_tensor\.grad = )(wgrad\.to\(weight_tensor\.dtype\))$",
    r"\1\2 * {} + (0 if weight_tensor.grad is None else weight_tensor.grad)",
)
A_PASSING_ROW = "--row=Linear-bf16"


def test_a_patched_bug_is_gone_and_excuses_nothing(run, on_edited_te):
    file, pattern, replacement = ADD_INSTEAD
    checked = on_edited_te(
        [(file, pattern, replacement.format(1))], "known-issues", "--check", OVERWRITES
    )
    assert (checked.status, "but gone:\n" in checked.output) == (0, True), checked.output
    # Its script's layer is narrower than the grid's, so this has the symptom and is another bug.
    another = replacement.format("(1 if len(wgrad) == 32 else 0.5)")
    row = "--row=Linear-current-microbatches+delay_wgrad_compute"
    done = run([(file, pattern, another)], "-m", "grid", A_PASSING_ROW, row)
    assert (done.status, f"It is not {OVERWRITES}" in done.output) == (1, True), done.output


def test_a_bug_that_comes_back_is_a_regression(run):
    edit = (
        "module/layernorm_mlp.py",
        r"(self.layer_norm_bias.requires_grad)\s+if self.layer_norm_bias is not None\s+else False",
        r"\1",
    )
    row = "--row=LayerNormMLP-current-normalization:RMSNorm+frozen:vectors+input_without_grad"
    done = run([edit], "-m", "grid", A_PASSING_ROW, row)
    assert done.status == 1, done.output
    assert "A regression: TE 2.21 fixed mlp-frozen-rmsnorm-raises" in done.output


def test_a_hit_fails_a_models_run_until_it_is_accepted(run, tmp_path):
    layer = {"name": "up", "module": "Linear", "in_features": 64, "out_features": 96, "tokens": 32}
    layer |= {"recipe": "current", "options": {"delay_wgrad_compute": True, "microbatches": True}}
    model = {"format": "te-conformance model", "version": 1, "name": "ours", "layers": [layer]}
    (tmp_path / "ours.json").write_text(json.dumps(model))
    options = ("-m", "model and not benchmark", f"--model={tmp_path}/ours.json")
    done = run([], *options)
    assert (done.status, f"--model: ours is hit by {OVERWRITES}" in done.output) == (1, True)
    page = (tmp_path / "out/report.html").read_text()
    assert f'issues/3437">{OVERWRITES}</a>' in page
    assert page.index("<td>silently wrong") < page.index("<td>crash") < page.index("<td>by design")
    assert run([], *options, f"--accept-issue={OVERWRITES}").status == 0


def raises(y):
    raise RuntimeError("an unrelated error")


FAULTS = {
    "error": ("__init__", raises, ""),
    "doubled output": ("joined", lambda y: y + y.detach(), "output"),
    "zero gradients": ("joined", lambda y: y.detach() + 0 * y, "grad("),
}
"""Each changes what a method of the blocks returns, and shows in one kind of result."""
STACK = Stack("2.21.0", torch.__version__, "9.0", simulated=True)
OPEN = {
    issue.id: Row.parse(issue.example)
    for issue in STACK.listed(shipped())
    if issue.example and not issue.example.startswith("test_")
    if any(not match.check for match in issue.match)
}


@pytest.fixture(scope="module")
def excuses():
    plugins = ["simulated_gpu.plugin"] * bool(CARD) + ["te_stand_in.plugin"]
    with closing(Scripts("cuda" if CARD else "cpu", plugins)) as scripts:
        yield Excuses(shipped(), STACK, scripts)


@pytest.mark.parametrize("name", OPEN)
def test_an_unrelated_fault_in_an_excused_row_is_red(excuses, monkeypatch, name):
    """The fault is in that row alone, so the rows that are run in its place do not show it."""
    row, hidden = OPEN[name], []

    def examined():
        target = TeTarget(torch.device(excuses.scripts.device))
        return Search(target, 0, excuses, Unsupported()).examine(row)

    clean = examined()
    judged = " ".join(m.subject for m in clean.measures if m.subject.startswith("step"))
    assert clean.failure is None
    for kind, (method, fault, result) in FAULTS.items():
        original = getattr(Block, method)

        def planted(block, *args, original=original, fault=fault):
            y = original(block, *args)
            is_the_reference = getattr(y, "dtype", None) == torch.float64
            return fault(y) if block.row == row and not is_the_reference else y

        with monkeypatch.context() as patch:
            patch.setattr(Block, method, planted)
            # A row that raises before it has a result cannot show that this is wrong.
            hidden += [kind] * (result in judged and examined().failure is None)
    assert hidden == []
