"""The suite goes red for the faults that it promises to catch. `ci/faults` plants many more."""

import re

import pytest

from faults.catalogue import CATALOGUE
from faults.running import run_checks
from support import ROOT, run_pytest


@pytest.mark.parametrize(
    ("fault", "checks"),
    [
        ("gain_of_half_a_percent", "numerics and torch-Linear-plain"),
        ("large_gemm_spoils_a_tile", "training_size"),
        ("torch_layer_gain", "numerics and TransformerLayer-plain"),
        ("corrupt_tile", "numerics and (torch-Linear-plain or TransformerLayer-plain)"),
        ("torch_silent_bf16", "numerics and plain and not (-LayerNorm- or RMSNorm)"),
        ("scales_frozen", "test_a_spike or test_any_sequence"),
    ],
)
def test_every_selected_check_catches(fault, checks):
    on_scaled_mm = "quantized and not (block_scaling or mxfp8 or nvfp4)"  # A CPU emulates those.
    outcome = run_checks("torch", fault, "-m", on_scaled_mm, "-k", checks)
    assert outcome.caught, outcome.output
    assert not outcome.crashed
    assert " 0 passed" in outcome.output


SHORT_OF_ATTENTION = """
import torch.nn.functional as F
F.scaled_dot_product_attention = lambda q, k, v, *_, **__: v + 0 * (q + k)
"""
LEAKING_MASK = """
import torch.nn.functional as F
attend = F.scaled_dot_product_attention
F.scaled_dot_product_attention = lambda q, k, v, *_, **__: attend(q, k, v)
"""


@pytest.mark.parametrize(
    ("fault", "failures"), [(SHORT_OF_ATTENTION, 2), (LEAKING_MASK, 3)], ids=["none", "leaking"]
)
def test_training_catches_broken_attention(tmp_path, fault, failures):
    run = run_pytest(tmp_path, "-m", "training and not quantized", plugin=fault)
    assert (run.status, run.count("failures")) == (1, failures)
    assert "final loss: got" in run.output


def test_a_shrunk_failure_comes_back_with_its_rerun_command(tmp_path):
    first = run_pytest(
        tmp_path, "-pfaults.plugin", "-xk", "test_any_sequence", FAULT="scale_ignored"
    )
    name = "test_any_sequence_of_steps_follows_the_model[torch-delayed_hybrid]"
    assert f"pytest -k '{name}' --level=quick --seed=1234" in first.output
    again = run_pytest(
        tmp_path, "-pfaults.plugin", "-k", name, "--seed=1234", FAULT="scale_ignored"
    )

    def steps(run):
        return [line for line in run.output.splitlines() if line.startswith("state.")]

    assert 0 < len(steps(first)) <= 6
    assert steps(again) == steps(first)


def test_the_docs_list_every_fault():
    table = (ROOT / "docs/faults.md").read_text()
    assert [name for name in CATALOGUE if f"| `{name}` |" not in table] == []
    assert "MISSED" not in table


def test_every_check_is_shown_to_go_red():
    _, catalogue = (ROOT / "docs/faults.md").read_text().split("## The catalogue")
    source = "".join(path.read_text() for path in ROOT.glob("suite/*/checks/test_*.py"))
    checks = set(re.findall(r"^def (test_\w+)", source, re.MULTILINE))
    assert checks == set(re.findall(r"`(test_\w+)`", catalogue))
