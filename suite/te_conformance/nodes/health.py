"""Runs the hardware checks on every GPU, within a scheduler's health-check timeout."""

import tempfile
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

from te_conformance.machine import defects, inventory, nvml
from te_conformance.machine.inventory import Slot
from te_conformance.machine.telemetry import Card
from te_conformance.nodes import launch, links, peers, summaries
from te_conformance.nodes.findings import Finding, Health, of_error
from te_conformance.nodes.summaries import Summary
from te_conformance.paths import CHECKS
from te_conformance.store import report_folder, results
from te_conformance.store.files import BadFile

SECONDS = 42.0  # Under 45 s with startup and cleanup. Slurm kills health checks at 60 s.
SECONDS_BESIDE_A_SOAK = 600.0
NVML_SECONDS = 15.0  # Without persistence mode, each GPU takes a second to wake.
# A hardware check takes a second or two, so one that takes a third of all the time has hung.
# The first gets twice that. On a cold file system the start is slow too, and time runs out first.
DEADLINE_SHARE = 1 / 3
# The driver keeps 1 or 2% of the memory. With far more in use, someone unseen may share the GPU.
UNSHARED_MEMORY = 0.1


@dataclass
class Verdict:
    findings: list[Finding] = field(default_factory=list)
    slots: list[Slot] = field(default_factory=list)
    tested: list[str] = field(default_factory=list)

    @property
    def health(self) -> Health:
        return min(self.findings).health if self.findings else Health.HEALTHY

    def __str__(self) -> str:
        """One line, to serve as a drain reason."""
        start = f"te-conformance {self.health.words}:"
        if not self.findings:
            return f"{start} {len(self.tested)} GPU(s) tested"
        worst, more = min(self.findings), len(self.findings) - 1
        where = next((f"{slot}:" for slot in self.slots if slot.uuid == worst.gpu), "")
        line = " ".join(f"{start} {where} {worst.detail}".split())[:300]
        return f"{line} [{worst.code}: {worst.next_step}]" + f" (and {more} more)" * bool(more)


def check(
    expected_gpus: int, seconds: float, report: Path | None, soak: float | None = None
) -> Verdict:
    until, answers = time.monotonic() + seconds, []
    asking = threading.Thread(target=lambda: answers.append(_ask_nvml(expected_gpus)), daemon=True)
    asking.start()
    asking.join(min(NVML_SECONDS, seconds))
    if asking.is_alive():
        return Verdict([Finding("hung", "NVML does not answer")])
    if not answers:
        return Verdict([Finding("error", "asking NVML raised an error")])
    [(verdict, occupied)] = answers
    if report:
        for slot in verdict.slots:
            report_folder.discard(report / slot.uuid)

    excluded = {finding.gpu for finding in verdict.findings}
    verdict.tested = [slot.uuid for slot in verdict.slots if slot.uuid not in excluded]
    deadline = max(1, (seconds - (soak or 0)) * DEADLINE_SHARE)
    args = ["-q", str(CHECKS / "test_hardware.py"), "--target=torch", f"--deadline={deadline:.0f}s"]
    args += ["--level=full", f"--soak={soak:f}s"] if soak else []
    with tempfile.TemporaryDirectory() as scratch:
        root = report or Path(scratch)
        statuses = launch.run_on_each({uuid: root / uuid for uuid in verdict.tested}, args, until)
        ran = [_read(uuid, statuses[uuid], root / uuid) for uuid in verdict.tested]
    runs = [run for run, _ in ran if run]
    found = [finding for _, finding in ran if finding]
    found += [run.finding(*defect) for run in runs for defect in run.defects]
    found += [finding for _, finding in (*peers.wrong_results(runs), *peers.other_bits(runs))]
    found += [*peers.narrow_links(runs), *peers.slow([r for r in runs if r.gpu not in occupied])]
    if soak:
        sound = [uuid for uuid in verdict.tested if all(f.gpu != uuid for f in found)]
        found += filter(None, [links.check(sound, until - time.monotonic())])
    # Several soaks see the same defect.
    once = {(finding.code, finding.gpu): finding for finding in reversed(found)}
    verdict.findings = sorted([*verdict.findings, *once.values()])
    return verdict


def _ask_nvml(expected_gpus: int) -> tuple[Verdict, set[str]]:
    """Returns NVML's findings, and the GPUs whose timings cannot be trusted."""
    if broken := nvml.broken_driver():
        return Verdict([Finding("driver", broken)]), set()
    slots = inventory.visible()
    cards = {slot.uuid: Card(slot.uuid.partition("-")[2]) for slot in slots if not slot.lost}
    occupied = {u for u, card in cards.items() if (card.memory_in_use() or 0) > UNSHARED_MEMORY}
    return Verdict([*_known(slots, cards, expected_gpus)], slots), occupied


def _known(slots: list[Slot], cards: dict[str, Card], expected_gpus: int) -> Iterator[Finding]:
    # Slurm's prolog sees only the job's GPUs, and the others are not missing.
    if expected_gpus and (installed := inventory.installed()) < expected_gpus:
        yield Finding("gpu-missing", f"{installed} of {expected_gpus} GPUs found")
    if not slots:
        yield Finding("no-gpu", "there is no GPU")
    for uuid, known in zip(cards, defects.of([*cards.values()]), strict=True):
        yield from (Finding(code, detail, gpu=uuid) for code, detail in known.items())
    for slot in slots:
        if slot.lost:
            yield Finding("gpu-lost", "it does not answer NVML", gpu=slot.uuid)
        if slot.processes:
            yield Finding("busy", "it is busy", gpu=slot.uuid)


def _read(uuid: str, status: int | None, folder: Path) -> tuple[Summary | None, Finding | None]:
    """A GPU's run, and whatever ended it other than a missed limit."""
    try:
        run = replace(summaries.read(folder), gpu=uuid)
    except BadFile:
        if status is None:
            return None, Finding("out-of-time", "the checks did not start in time", gpu=uuid)
        return None, of_error(launch.last_words(folder), uuid)
    checks = results.load(folder).checks
    for check in checks:
        if check.outcome == "failed" and all(measure.passed for measure in check.measures):
            return run, of_error(f"{check.name}: {check.message}", uuid)
    if run.status == "passed" or (run.status == "failed" and (run.wrong or run.defects)):
        return run, None
    during = f"during {', '.join(run.running) or 'set-up'}"
    if run.status == "nothing tested":
        code, detail = "incomplete", next((check.message for check in checks), "no check ran")
    elif status is None:
        code, detail = "out-of-time", f"out of time {during}"
    elif "Timeout (" in (folder / launch.LOG).read_text(errors="replace"):
        code, detail = "hung", f"hung {during}"
    else:
        code, detail = "error", f"crashed with status {status} {during}"
    return run, run.finding(code, detail)
