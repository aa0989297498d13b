"""Runs the hardware checks on every GPU, within a scheduler's health-check timeout."""

import re
import tempfile
import threading
import time
from dataclasses import dataclass
from enum import IntEnum
from pathlib import Path

from te_conformance.machine import inventory, nvml
from te_conformance.machine.inventory import Slot
from te_conformance.nodes.launch import last_words, run_on_each
from te_conformance.store import report_folder, results
from te_conformance.store.files import BadFile

SECONDS = 42.0  # Under 45 s with startup and cleanup. Slurm kills health checks at 60 s.
NVML_SECONDS = 8.0
# A hardware check takes a second or two, so one that takes a third of all the time has hung.
DEADLINE_SHARE = 1 / 3


class Health(IntEnum):
    HEALTHY = 0
    HARDWARE_FAULT = 1
    SOFTWARE_FAULT = 2
    COULD_NOT_TEST = 3


@dataclass(frozen=True)
class Finding:
    health: Health
    detail: str
    slot: Slot | None = None

    def __str__(self) -> str:
        what = self.health.name.lower().replace("_", " ")
        where = f"{self.slot}: " if self.slot else ""
        return " ".join(f"te-conformance {what}: {where}{self.detail}".split())[:300]


def check(expected_gpus: int, seconds: float, report: Path | None) -> list[Finding]:
    """Findings, worst first, or a single HEALTHY finding."""
    until, answers = time.monotonic() + seconds, []
    asking = threading.Thread(
        target=lambda: answers.append((nvml.broken_driver(), inventory.visible())), daemon=True
    )
    asking.start()
    asking.join(min(NVML_SECONDS, seconds))
    if not answers:
        return [Finding(Health.HARDWARE_FAULT, "NVML does not answer")]
    broken, slots = answers[0]
    if report:
        for slot in slots:
            report_folder.discard(report / slot.uuid)
    if broken:
        return [Finding(Health.SOFTWARE_FAULT, broken)]

    findings = [
        Finding(Health.HARDWARE_FAULT, "it does not answer NVML", s) for s in slots if s.lost
    ]
    findings += [Finding(Health.COULD_NOT_TEST, "it is busy", s) for s in slots if s.processes]
    if len(slots) < expected_gpus:
        findings.append(
            Finding(Health.HARDWARE_FAULT, f"{len(slots)} of {expected_gpus} GPUs found")
        )
    if not slots:
        findings.append(Finding(Health.COULD_NOT_TEST, "there is no GPU"))

    idle = [slot for slot in slots if not slot.lost and not slot.processes]
    args = ["-q", "-m", "hardware", "--target=torch", f"--deadline={seconds * DEADLINE_SHARE:.0f}s"]
    with tempfile.TemporaryDirectory() as scratch:
        root = report or Path(scratch)
        statuses = run_on_each({slot.uuid: root / slot.uuid for slot in idle}, args, until)
        for slot in idle:
            health, detail = _diagnose(statuses[slot.uuid], root / slot.uuid)
            findings += [Finding(health, detail, slot)] * bool(health)
    healthy = Finding(Health.HEALTHY, f"{len(slots)} GPU(s) tested")
    return sorted(findings, key=lambda finding: finding.health) or [healthy]


def _diagnose(status: int | None, folder: Path) -> tuple[Health, str]:
    try:
        run = results.load(folder)
    except BadFile:
        if status is None:
            return Health.COULD_NOT_TEST, "the checks did not start in time"
        return _by_error(last_words(folder))
    for failure in (check for check in run.checks if check.outcome == "failed"):
        if missed := next((measure for measure in failure.measures if not measure.passed), None):
            return (
                Health.HARDWARE_FAULT,
                f"{failure.name}: {missed.subject}: {missed.where or missed.got}",
            )
        return _by_error(f"{failure.name}: {failure.message}")
    if run.ending.status == "passed":
        return Health.HEALTHY, ""
    if run.ending.status == "nothing tested":
        return Health.COULD_NOT_TEST, next((check.message for check in run.checks), "no check ran")
    during = f"during {', '.join(run.ending.running) or 'set-up'}"
    if status is None:
        return Health.COULD_NOT_TEST, f"out of time {during}"
    if "Timeout (" in (folder / "output.log").read_text(errors="replace"):
        return Health.HARDWARE_FAULT, f"hung {during}"
    return Health.SOFTWARE_FAULT, f"crashed with status {status} {during}"


def _by_error(error: str) -> tuple[Health, str]:
    if re.search(r"out of memory|busy or unavailable", error):
        return Health.COULD_NOT_TEST, error
    if re.search(r"ECC|launch failure|illegal (memory|instruction)|hardware|NVLink", error):
        return Health.HARDWARE_FAULT, error
    return Health.SOFTWARE_FAULT, error
