"""Runs the real checks with one fault planted."""

import os
import re
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from xml.etree import ElementTree

ROOT = Path(__file__).resolve().parents[2]
TE_VERSION = "2.21.0"
JUDGED = r"got .*, allowed|DID NOT RAISE|the output is torch"


@dataclass(frozen=True)
class Outcome:
    status: int
    missed_a_limit: list[str]
    """Checks that failed by their own judgement."""
    crashed: list[str]
    """Checks that raised something else, as a badly planted fault would make them."""
    output: str

    @property
    def caught(self):
        return self.status == 1 and bool(self.missed_a_limit)


def run_checks(target, fault, *args, **environment):
    if target == "te":
        command = [str(ROOT / "ci/te-on-cpu"), TE_VERSION]
    else:
        command = [sys.executable, "-m", "pytest", "--cpu", f"--target={target}"]
    if fault:
        command += ["-p", "faults.plugin"]
    environment |= {"FAULT": fault or "", "OMP_NUM_THREADS": "1", "PYTHONPATH": f"{ROOT}/tests"}
    with tempfile.TemporaryDirectory() as folder:
        junit = Path(folder, "junit.xml")
        done = subprocess.run(
            [*command, "-q", "--tb=line", "-pno:cacheprovider", f"--junitxml={junit}", *args],
            cwd=ROOT,
            env=os.environ | environment,
            capture_output=True,
            text=True,
        )
        cases = ElementTree.parse(junit).iter("testcase") if junit.exists() else []
    failures = {
        case.get("name"): problem.get("message")
        for case in cases
        for problem in [*case.iter("failure"), *case.iter("error")]
    }
    judged = [name for name, text in failures.items() if re.search(JUDGED, text)]
    crashed = [name for name in failures if name not in judged]
    return Outcome(done.returncode, judged, crashed, done.stdout + done.stderr)
