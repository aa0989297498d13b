"""A pytest plugin for users' own tests: `pytest_plugins = ["te_conformance.audit.fixture"]`."""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import pytest
from torch import nn

from te_conformance.audit.trials import Loss
from te_conformance.audit.verifying import Verification, verify
from te_conformance.judge.measure import Expectations
from te_conformance.store.plans import Plan


@pytest.fixture
def assert_plan_holds() -> Callable[..., Verification]:
    """Fails unless a model stays in its plan's budget and really runs FP8 where planned."""

    def check(
        model: nn.Module,
        batches: Iterable[Any],
        loss: Loss,
        plan: Plan | str | Path,
        *,
        target: str | None = None,
        as_is: bool = False,
    ) -> Verification:
        __tracebackhide__ = True
        plan = plan if isinstance(plan, Plan) else Plan.load(plan)
        verification = verify(model, batches, loss, plan, target=target, as_is=as_is)
        Expectations()(*verification.measures)
        return verification

    return check
