"""The ledger: `te-conformance coverage`, its line in the verdict, and the spy behind its record."""

import json
import re
import sys

import pytest

from support import python
from te_conformance.cli import main
from te_conformance.plugin.verdict import unknown_parts_of_te
from te_conformance.report import ledger as report
from te_conformance.store import ledger

RECORD = {(2, 5): {"Linear(bias)", "fp8_autocast"}, (2, 12): {"Linear(bias)", "Linear(name)"}}
# A TE small enough to see all of, with one argument and one switch that no release has.
TE = {
    "__init__.py": "__version__ = '2.21.0'",
    "common/recipe/__init__.py": "from enum import Enum\nclass Format(Enum): E4M3 = 1",
    "pytorch/ops.py": "",
    "pytorch/optimizers.py": "",
    "pytorch/__init__.py": """
import os, torch
class Linear(torch.nn.Module):
    def __init__(self, in_features, bias=True, ub_name=None, planted=0):
        super().__init__()
        assert planted < 9
    def forward(self, inp, fp8_output=False):
        os.getenv("NVTE_PLANTED"), os.getenv("NVTE_DEBUG"), Linear(1, ub_name="by TE itself")
""",
}
EVERY_TEST_IS_A_CHECK = """
import pytest
@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    report.check = "its record"
    return report
"""
UNDER_THE_SPY = """
import inspect, pytest
import transformer_engine.pytorch as te
def test_passes(monkeypatch):
    assert list(inspect.signature(te.Linear).parameters)[-1] == "planted"
    monkeypatch.setenv("NVTE_PLANTED", "1")
    te.Linear(8, True, planted=1)(None, fp8_output=False)
def test_is_refused():
    with pytest.raises(AssertionError): te.Linear(8, bias=False, planted=9)
@pytest.mark.parametrize("end", [pytest.skip, pytest.xfail])
def test_does_not_pass(end): te.Linear(8, bias=False), end("no")
"""


@pytest.fixture
def te(tmp_path):
    for name, source in TE.items():
        (tmp_path / "transformer_engine" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "transformer_engine" / name).write_text(source)
    return tmp_path


@pytest.fixture
def installed(te, monkeypatch):
    def of_te():
        return [name for name in sys.modules if name.split(".")[0] == "transformer_engine"]

    monkeypatch.syspath_prepend(te)
    for name in of_te():
        monkeypatch.delitem(sys.modules, name)
    yield
    for name in of_te():
        del sys.modules[name]


@pytest.mark.usefixtures("installed")
def test_what_is_planted_in_te_is_unknown(capsys):
    assert main(["coverage", "--json"]) == 0
    statuses = {e["name"]: e["status"] for e in json.loads(capsys.readouterr().out)["entries"]}
    assert (statuses["Linear(bias)"], statuses["Linear(ub_name)"]) == ("checked", "left out")
    assert statuses["Linear(planted)"] == statuses["NVTE_PLANTED"] == "unknown"
    assert main(["coverage"]) == 0
    text = capsys.readouterr().out
    assert re.search(r"simulated runs.*\nUnknown to this suite: Linear\(planted\)", text, re.DOTALL)
    assert max(map(len, text.splitlines())) <= 100


@pytest.mark.usefixtures("installed")
def test_the_verdict_counts_them_and_survives_any_te():
    (line,) = unknown_parts_of_te()
    assert re.match(r"unknown to this suite \(\d\): TE's Linear\(planted\)", line)
    del sys.modules["transformer_engine"].__version__
    assert "could not be counted: AttributeError" in unknown_parts_of_te()[0]
    assert report.verdict(report.draw_up("2.21.0", ["Linear(bias)"])) == []


def test_without_te(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "transformer_engine.pytorch", None)
    assert (main(["coverage"]), "does not import" in capsys.readouterr().err) == (2, True)


@pytest.mark.parametrize(
    ("te", "name", "status"),
    [
        ("2.1.0", "fp8_autocast", "checked"),
        ("2.11.0", "Linear(name)", "left out"),
        ("2.22.0.dev0+abc", "Linear(name)", "checked"),
        ("2.12.0", "fp8_autocast", "left out"),
        ("2.12.0", "InferenceParams(new)", "left out"),
        ("2.12.0", "Linear(ub_new)", "unknown"),
    ],
)
def test_each_release_has_the_nearest_older_record(monkeypatch, te, name, status):
    monkeypatch.setattr(ledger, "load_checked", lambda: RECORD)
    assert report.draw_up(te, [name]).entries[0].status == status


def test_no_main_module_is_left_out_whole():
    whole = {*report.MODULES, "ops.Linear", "ops.BasicLinear", "ops.Sequential"}
    assert not whole & ledger.load_reasons().keys()


def test_the_spy_records_only_what_passing_checks_gave_te(te):
    (te / "conftest.py").write_text(EVERY_TEST_IS_A_CHECK)
    (te / "test_it.py").write_text(UNDER_THE_SPY)
    (te / "checked.json").write_text('{"version": 1, "entries": {"Linear(bias)": "2.5 2.21"}}')
    code = """
import pathlib, pytest
from te_conformance.store import ledger
ledger.CHECKED = pathlib.Path("checked.json")
for mode in ("verify", "write", "verify"):
    print("status", int(pytest.main(["-pte_spy.plugin", f"--ledger={mode}"])))
"""
    done = python(te, "-c", code, NVTE_DEBUG="1", PYTEST_DISABLE_PLUGIN_AUTOLOAD="1")
    assert re.findall(r"status (\d)", done.output) == ["1", "0", "0"], done.output
    assert "claims what this run did not show: Linear(bias)\n" in done.output
    seen = ["Linear", "Linear(in_features)", "Linear(planted)", "Linear.forward(inp)"]
    wanted = dict.fromkeys([*seen, "NVTE_PLANTED"], "2.21") | {"Linear(bias)": "2.5"}
    assert json.loads((te / "checked.json").read_text())["entries"] == wanted
