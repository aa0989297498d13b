import os
import re
import shutil
import subprocess
from importlib.util import find_spec
from pathlib import Path

import pytest

from support import ROOT, Finished
from te_conformance.store import results


@pytest.fixture
def on_edited_te(tmp_path):
    def run(edits, *args):
        """Runs ci/te-on-cpu. An edit is a file, a pattern and its replacement."""
        copy = tmp_path / "te-conformance/te-2.21.0"
        release = Path(find_spec("transformer_engine").origin).parents[1]
        shutil.copytree(release, copy, dirs_exist_ok=True)
        for file, pattern, replacement in edits:
            path = copy / "transformer_engine/pytorch" / file
            edited, count = re.subn(pattern, replacement, path.read_text())
            assert count, f"{pattern} is not in {file}"
            path.write_text(edited)
        done = subprocess.run(
            [ROOT / "ci/te-on-cpu", "2.21.0", *args],
            env=os.environ | {"XDG_CACHE_HOME": str(tmp_path), "PYTHONPATH": ""},
            cwd=ROOT,
            capture_output=True,
            text=True,
        )
        return Finished(done.returncode, done.stdout + done.stderr)

    return run


@pytest.fixture
def run(on_edited_te, tmp_path):
    def with_a_report(edits, *args):
        finished = on_edited_te(edits, "--require=te", f"--report={tmp_path}/out", *args)
        finished.checks = results.load(tmp_path / "out").checks
        return finished

    return with_a_report
