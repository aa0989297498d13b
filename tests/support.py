"""Runs the suite as a user does, in a process of its own."""

import multiprocessing
import os
import re
import runpy
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from xml.etree import ElementTree

import pytest

ROOT = Path(__file__).resolve().parents[1]
OUTSIDE_DATA = Path(os.environ.get("TE_CONFORMANCE_DATA", ROOT.parent / "shared" / "data"))

needs_newest_te = pytest.mark.skipif(
    not os.getenv("TE_CONFORMANCE_COMMAND", "").startswith("ci/te-on-cpu 2.21.0"),
    reason="it runs under ci/te-on-cpu 2.21.0",
)

# Importing torch is half of a short run, so runs are forked from a process that has done it.
FORKS = multiprocessing.get_context("forkserver")
FORKS.set_forkserver_preload(["torch", "torch.fx.experimental.symbolic_shapes", "numpy"])
SECONDS = 900

ONE_CHECK = ("-k", "test_fp8_linear and torch-Linear-smallest and delayed")


@dataclass
class Finished:
    status: int
    printed: str
    junit: Path | None = None

    @property
    def output(self):
        """With the lines that the summary wrapped joined again."""
        return re.sub(r"\n {6}(?=\S)", " ", self.printed)

    @property
    def summary(self):
        """The lines after the progress dots."""
        return self.printed.rpartition("%]\n")[2].splitlines()

    def count(self, what):
        return int(ElementTree.parse(self.junit).find("testsuite").get(what))


def outside_data(name):
    if not (OUTSIDE_DATA / name).exists():
        pytest.skip(f"{name} is other people's data; set TE_CONFORMANCE_DATA to its folder")
    return OUTSIDE_DATA / name


def environment(folder, **variables):
    paths = os.pathsep.join(map(str, [folder, ROOT / "suite", ROOT / "tests"]))
    of_this_run = ("TE_CONFORMANCE_COMMAND", "PYTEST_XDIST_")
    inherited = {k: v for k, v in os.environ.items() if not k.startswith(of_this_run)}
    return inherited | {"PYTHONPATH": paths, "OMP_NUM_THREADS": "1", "COLUMNS": "200"} | variables


def python(folder, *args, cwd=None, **variables):
    done = subprocess.run(
        [sys.executable, *map(str, args)],
        cwd=cwd or folder,
        env=environment(folder, **variables),
        capture_output=True,
        text=True,
        timeout=SECONDS,
    )
    return Finished(done.returncode, done.stdout + done.stderr)


def pytest_arguments(folder, *args, plugin=None, cpu=True):
    """`plugin` is source code.

    TE and torchao are hidden, so that the tests mean the same on every machine.
    """
    hide = "import sys; sys.modules['transformer_engine'] = sys.modules['torchao'] = None\n"
    (folder / "planted.py").write_text(hide + (plugin or ""))
    options = ["-pplanted", "-pno:cacheprovider", f"--junitxml={folder / 'junit.xml'}"]
    return ["-m", "pytest", *options, *["--cpu"] * cpu, *map(str, args)]


def run_pytest(folder, *args, plugin=None, cpu=True, **variables):
    arguments = pytest_arguments(folder, *args, plugin=plugin, cpu=cpu)
    with tempfile.NamedTemporaryFile("r") as output:
        given = arguments[2:], environment(folder, **variables), output.name
        run = FORKS.Process(target=_be_pytest, args=given)
        run.start()
        run.join(SECONDS)
        run.kill()
        return Finished(run.exitcode, output.read(), folder / "junit.xml")


def _be_pytest(arguments, variables, output):
    """As `python -m pytest` in the checkout."""
    import torch

    for stream in (1, 2):
        os.dup2(os.open(output, os.O_WRONLY | os.O_APPEND), stream)
    os.environ.clear()
    os.environ.update(variables)
    os.chdir(ROOT)
    torch.set_num_threads(int(variables["OMP_NUM_THREADS"]))
    sys.path[:0] = [str(ROOT), *variables["PYTHONPATH"].split(os.pathsep)]
    sys.argv = ["pytest", *arguments]
    runpy.run_module("pytest", run_name="__main__", alter_sys=True)


def command(folder, *args, **variables):
    return python(folder, "-m", "te_conformance", *args, **variables)
