"""Audits a user's model: observes its layers, then plans, applies and guards their precisions."""

from te_conformance.audit.applying import apply
from te_conformance.audit.errors import AuditError
from te_conformance.audit.guarding import Guard
from te_conformance.audit.planning import make_plan, uniform_plan
from te_conformance.audit.verifying import verify
from te_conformance.audit.watching import Watch
from te_conformance.store.plans import Budget, Plan

__all__ = [
    "AuditError",
    "Budget",
    "Guard",
    "Plan",
    "Watch",
    "apply",
    "make_plan",
    "uniform_plan",
    "verify",
]
