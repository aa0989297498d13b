"""Files that the first release wrote."""

from pathlib import Path

import torch
from audited import Branches, batches, loss

from te_conformance.audit import Guard, Plan, verify

DATA = Path(__file__).parents[1] / "data"


def model():
    return Branches(outliers=[1], tiny=[2], count=4)


def test_a_version_1_plan_holds_and_is_saved_unchanged(tmp_path):
    plan = Plan.load(DATA / "plan-1.json")
    assert verify(model(), batches(), loss, plan, target="torch").passed
    plan.save(tmp_path / "plan.json")
    assert (tmp_path / "plan.json").read_text() == (DATA / "plan-1.json").read_text()


def test_a_version_1_guard_resumes():
    state = torch.load(DATA / "guard-1.pt")
    with Guard(model(), Plan.load(DATA / "plan-1.json"), target="torch") as guard:
        guard.load_state_dict(state)
        assert list(guard.precisions.values()) == ["bf16", "bf16", "fp8_current", "bf16"]
        assert guard.state_dict() == state
