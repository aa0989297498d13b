"""The likely cause of a failure, from what the rest of the run shows."""

from collections.abc import Sequence
from typing import NamedTuple

from te_conformance.store.results import Check


class Cause(NamedTuple):
    likely: str
    next_step: str


_CARD = "Run `pytest -m hardware --soak 10m` on this card, and the same check on another."
_BELOW = "Compare the driver and CUDA with the last good run's; then run `pytest -m hardware`."


def cause_of(failure: Check, checks: Sequence[Check]) -> Cause:
    others = {
        check.target: check.outcome
        for check in checks
        if (check.name, check.parameters) == (failure.name, failure.parameters)
    }
    te, torch = others.get("te"), others.get("torch")
    if failure.repeated is False:
        return Cause("the card: it passed when it was repeated", _CARD)
    if failure.name == "test_soak":
        return Cause("the card or its cooling", _CARD)
    if te == torch == "failed":
        return Cause("cuBLAS, the driver or the card: te and torch both fail", _BELOW)
    if (failure.target, torch) == ("te", "passed"):
        step = "Try the last good TE. If this is a fault of TE's, list it with --known-issues."
        return Cause("Transformer Engine: the torch target passes the same check", step)
    if "passed" in others.values():
        step = f"Try the last good {failure.target}."
        return Cause(f"{failure.target}: another target passes the same check", step)
    step = "Run `te-conformance doctor`, and `te-conformance compare` against the last good report."
    return Cause("unknown: no other target ran this check", step)
