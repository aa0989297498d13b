"""The likely cause of a failure, from what the rest of the run shows."""

from collections.abc import Sequence
from typing import NamedTuple

from te_conformance.store.results import CRASH, CUSTOM, UNREPEATED, Check


class Cause(NamedTuple):
    likely: str
    next_step: str


_CARD = "Run `pytest -m hardware --soak 10m` on this card, and the same check on another."
_BELOW = "Compare torch, CUDA and the driver with the last good run's; run `pytest -m hardware`."


def cause_of(failure: Check, checks: Sequence[Check]) -> Cause:
    outcomes = {
        check.target: check.outcome
        for check in checks
        if (check.name, check.parameters) == (failure.name, failure.parameters)
        # An emulated recipe says nothing about the kernels that the others call.
        and (check.target == failure.target or not check.emulated)
    }
    passed, failed = ([t for t, o in outcomes.items() if o == w] for w in ("passed", "failed"))
    if failure.message.startswith(UNREPEATED):
        step = f"If the runs are only roundings apart, a kernel adds in any order. If not: {_CARD}"
        return Cause("kernels that do not repeat: two equal runs differ, with no option", step)
    if failure.repeated is False:
        return Cause("the card: it passed when it was repeated", _CARD)
    if failure.message.startswith("[XPASS(strict)]"):
        return Cause("a known issue that no longer shows", "Correct or remove its entry.")
    if replays := failure.evidence.replays:
        if replays[0].outcome == "does not load":
            step = "Take the way out that the failure names, here and in your job."
            return Cause("this stack does not take the recorded checkpoint as it is", step)
        step = "Run `-m numerics` on both stacks, to learn which of them is wrong."
        return Cause("what changed between the recording's stack and this one", step)
    if failure.kind == CUSTOM:
        return Cause(f"what your check {failure.name} tests", "See the check's own message.")
    if failure.kind == CRASH:
        step = "Run it without -n, to see the crash, the deadline's stacks or the lack of memory."
        return Cause("unknown: its xdist worker died", step)
    if {check.kind for check in checks if check.outcome == "failed"} == {"grid"}:
        step = "Run `-m grid` with that --row on the last good TE; list a bug with --known-issues."
        return Cause("Transformer Engine, under the options named: only the grid fails", step)
    if failure.name.startswith("test_soak"):
        return Cause("the card or its cooling", _CARD)
    if "torch" in failed and (len(failed) > 1 or not passed):
        return Cause("cuBLAS, the driver or the card: plain PyTorch fails the check", _BELOW)
    if failure.target == "te" and "torch" in passed:
        step = "Try the last good TE. If this is a bug of TE's, list it with --known-issues."
        return Cause("Transformer Engine: the torch target passes the same check", step)
    if passed:
        step = f"Try the last good {failure.target}."
        return Cause(f"{failure.target}: another target passes the same check", step)
    step = "Run `te-conformance doctor`, and `te-conformance compare` against the last good report."
    return Cause("unknown: no other target passed this check on real kernels", step)
