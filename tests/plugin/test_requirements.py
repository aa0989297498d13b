"""Exit status 0 means that a check passed for everything that was asked for by name."""

import os
import sys
import tempfile
from pathlib import Path

import pytest
from hypothesis import given, seed, settings
from hypothesis import strategies as st

from support import FORKS, run_pytest

# Each check that passes leaves a file, so that the oracle owes nothing to the suite's records.
CHECKS = """
import pathlib, pytest
from te_conformance.api import BF16, CURRENT, FP32, MXFP8

@pytest.mark.parametrize("precision", [FP32, BF16, CURRENT, MXFP8])
def test_passes(target, precision):
    emulated = precision == MXFP8 and "mxfp8" in target.emulated
    pathlib.Path(f"passed {target.name} {precision} {emulated}").touch()

@pytest.mark.parametrize("precision", [CURRENT])
def test_skips(target, precision):
    pytest.skip("never runs")

@pytest.mark.xfail
@pytest.mark.parametrize("precision", [CURRENT])
def test_known(target, precision):
    assert False

def test_no_check():
    pass
"""
MEETS = {
    "te": lambda target, precision, emulated: target == "te",
    "gpu": lambda *passed: True,
    "bf16": lambda target, precision, emulated: precision.startswith("bf16"),
    "fp8": lambda target, precision, emulated: "_" in precision and emulated == "False",
    "mxfp8": lambda target, precision, emulated: "mxfp8" in precision and emulated == "False",
}
WORDS = ["te-", "torch-", "fp32", "current", "mxfp8", "skips", "known", "no_check", "not current"]


def run_on(machine, folder, args):
    import machines
    from te_conformance.cli import main
    from te_conformance.targets import registry

    os.chdir(folder)
    os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    machines.pretend(machine)
    create = registry.create

    def with_kernels_on_te(name, described):
        target = create(name, described)
        target.emulated = frozenset() if name == "te" else target.emulated
        return target

    registry.create = with_kernels_on_te
    sys.exit(main(["run", "-q", "test_site.py", *args]))


def test_exit_0_implies_a_passed_check_for_each_requirement():
    statuses = set()

    @seed(0)
    @settings(max_examples=60, deadline=None, database=None)
    @given(
        machine=st.sampled_from(["B200", "H100", "A100", "TE absent", "no driver"]),
        required=st.sets(st.sampled_from(sorted(MEETS)), min_size=1, max_size=2),
        targets=st.sets(st.sampled_from(["te", "torch"])),
        words=st.lists(st.sampled_from(WORDS), max_size=2),
        marker=st.sampled_from(["", "fp8", "not quantized", "not te"]),
    )
    def holds(machine, required, targets, words, marker):
        args = [f"--require={name}" for name in required] + [f"--target={t}" for t in targets]
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "test_site.py").write_text(CHECKS)
            args += ["-k", " or ".join(words), "-m", marker]
            run = FORKS.Process(target=run_on, args=(machine, folder, args))
            run.start()
            run.join()
            passed = [path.name.split()[1:] for path in Path(folder).glob("passed *")]
        statuses.add(run.exitcode)
        if run.exitcode == 0:
            assert all(any(MEETS[name](*check) for check in passed) for name in required)
            assert targets <= {check[0] for check in passed}
            assert machine != "no driver" or required == {"bf16"}

    holds()
    assert statuses == {0, 1, 4, 5}


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["--require=te", "--target=torch"], "--require te is not met: no such check passed"),
        (["--require=fp8", "-m", "not quantized"], "--require fp8 is not met"),
    ],
)
def test_the_verdict_names_what_is_not_met(tmp_path, args, message):
    on_an_h100 = "import machines; machines.pretend('H100')"
    run = run_pytest(tmp_path, "-k", "Linear-smallest", *args, plugin=on_an_h100)
    assert (run.status, message in run.output, "FAILED on" in run.output) == (1, True, True)
