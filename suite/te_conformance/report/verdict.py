"""The lines that say what a run tested, on what, and what it did not."""

from collections import Counter
from collections.abc import Iterable, Sequence

from te_conformance.machine.capabilities import WHY_NOT
from te_conformance.machine.description import Machine
from te_conformance.report.causes import cause_of
from te_conformance.store.results import Check

_LABELS = {
    "skipped": "skipped",
    "xfailed": "known issue",
    "failed": "likely cause",
    "passed": "notice",
}


def headline(status: str, machine: Machine, level: str) -> str:
    simulated = " with simulated TE" * machine.te.simulated
    return f"{status.upper()} on {machine.device}{simulated}, level {level}"


def ran(checks: Iterable[Check]) -> list[Check]:
    return [check for check in checks if check.outcome in ("passed", "failed")]


def by_target(checks: Sequence[Check], targets: Iterable[str]) -> list[str]:
    lines = []
    for target in targets:
        own = [check for check in ran(checks) if check.target == target]
        outcomes, kinds = Counter(c.outcome for c in own), Counter(c.kind for c in own)
        if own:
            totals = f"{outcomes['passed']} passed, {outcomes['failed']} failed"
            by_kind = ", ".join(f"{count} {kind}" for kind, count in kinds.most_common())
            lines.append(f"target {target}: {totals} ({by_kind})")
        if emulated := sorted({recipe for check in own for recipe in check.emulated}):
            lines.append(f"  emulated, for lack of a kernel: {', '.join(emulated)}")
        lines += dict.fromkeys(f"  {note}" for check in own for note in check.evidence.notes)
    return lines


def te_and_tensor_cores(checks: Sequence[Check], machine: Machine) -> list[str]:
    on_te = [check for check in ran(checks) if check.target == "te"]
    if not on_te:
        te = f"not tested ({WHY_NOT['te'](machine) or 'none of its checks ran'})"
    elif machine.te.simulated:
        te = f"{machine.te.version} simulated (its Python ran on the CPU; its kernels did not)"
    else:
        in_fp8 = any(check.quantized for check in on_te)
        te = f"{machine.te.version} tested{'' if in_fp8 else ', but not in FP8'}"
    real_gpu = not WHY_NOT["gpu"](machine)
    if real_gpu and any(check.quantized and not check.emulated for check in ran(checks)):
        cores = "tested"
    else:
        cores = f"not tested ({WHY_NOT['fp8'](machine) or 'no FP8 check ran'})"
    return [f"Transformer Engine: {te}", f"FP8 tensor cores: {cores}"]


def reasons(of: Sequence[Check], checks: Sequence[Check]) -> list[str]:
    counts = Counter(
        (_LABELS[c.outcome], cause_of(c, checks).likely if c.outcome == "failed" else c.message)
        for c in of
        if c.outcome != "passed" or c.message
    )
    return [f"{label} ({count}): {reason}" for (label, reason), count in sorted(counts.items())]
