"""`te-conformance doctor`."""

import argparse
import json
import os
import signal
import sys
import tempfile
import time
from dataclasses import asdict
from pathlib import Path
from typing import IO, Any

from te_conformance import processes
from te_conformance.doctor import trial
from te_conformance.doctor.findings import Finding
from te_conformance.machine.install_failures import likely_cause
from te_conformance.option_values import duration

LOG_TAIL_BYTES = 2**20


def add_to(commands: Any) -> None:
    parser = commands.add_parser("doctor", help="say whether this machine can run FP8")
    parser.add_argument("--json", action="store_true")
    parser.add_argument("--timeout", type=duration, default=120, help="per step (default: 120s)")
    parser.add_argument("--explain", type=Path, metavar="LOG", help="only explain a failed install")
    parser.set_defaults(command=_run)


def _run(options: argparse.Namespace) -> int:
    if options.explain:
        with options.explain.open("rb") as log:
            log.seek(max(0, options.explain.stat().st_size - LOG_TAIL_BYTES))
            print(f"Likely cause: {likely_cause(log.read().decode(errors='replace'))}.")
        return 0
    findings = examine(options.timeout)
    broken = [finding for finding in findings if finding.status == "broken"]
    works = [f.subject for f in findings if f.proves_fp8]
    if options.json:
        answer = {"version": 1, "fp8": bool(works), "broken": bool(broken), "recipes": works}
        print(json.dumps({**answer, "findings": [asdict(f) for f in findings]}, indent=2))
    else:
        for finding in findings:
            print(f"{finding.status:7}{finding.subject}: {' '.join(finding.detail.split())}")
            print(f"{'':7}-> {finding.advice}\n" * bool(finding.advice), end="")
        print(f"\n{_conclusion(findings, works)}")
        print(
            f"Broken: {', '.join(finding.subject for finding in broken)}.\n" * bool(broken), end=""
        )
    return 1 if broken else 0


def _conclusion(findings: list[Finding], works: list[str]) -> str:
    if any(name.startswith("te:") for name in works):
        return "This machine runs FP8, with Transformer Engine."
    if works:
        return "This machine runs FP8 with torch, but not with Transformer Engine."
    why = next((f.detail for f in findings if f.subject == "GPU" and f.status != "ok"), "see above")
    return f"This machine cannot run FP8: {why}."


def examine(timeout: float) -> list[Finding]:
    """Runs the diagnosis in a child process, so that a crash or a hang becomes a finding."""
    with (
        tempfile.TemporaryFile() as output,
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch,
    ):
        command = [sys.executable, "-m", trial.__name__]
        cache = {"TRITON_CACHE_DIR": os.getenv("TRITON_CACHE_DIR", scratch)}
        home_is_writable = os.access(os.path.expanduser("~"), os.W_OK)
        child = processes.start(command, output, {} if home_is_writable else cache)
        try:
            _wait(child, output, timeout)
        finally:
            status = child.poll()
            processes.kill([child])
        lines = processes.written_to(output).splitlines()
    events = [
        json.loads(line.removeprefix(trial.MARK)) for line in lines if line.startswith(trial.MARK)
    ]
    findings = [Finding(**event) for event in events if "subject" in event]
    if status != 0:
        step = next((e["starting"] for e in reversed(events) if "starting" in e), "Python")
        said = " ".join([line for line in lines if line and not line.startswith(trial.MARK)][-3:])
        if status is None:
            findings.append(
                Finding(step, "broken", f"hung for {timeout:g} s", "look for an Xid in dmesg")
            )
        else:
            how = signal.Signals(-status).name if status < 0 else f"status {status}"
            findings.append(
                Finding(step, "broken", f"crashed with {how}. {said}", likely_cause(said))
            )
    return findings


def _wait(child: processes.Child, output: IO[bytes], timeout: float) -> None:
    """The timeout is per step, since several steps compile and the total can be long."""
    steps, deadline = 0, time.monotonic() + timeout
    while child.poll() is None and time.monotonic() < deadline:
        time.sleep(0.1)
        if (seen := processes.written_to(output).count(trial.MARK)) > steps:
            steps, deadline = seen, time.monotonic() + timeout
