"""The CI templates' own shell steps, in a team's repository, with the suite installed from git.

The clock is scripted, and the settings ask for a CPU. GitHub's and GitLab's caches are a folder
that stays.
"""

import os
import shutil
import site
import subprocess
import sys
import venv
from pathlib import Path

import pytest
import yaml

from support import ROOT

OWN_CHECK = """
import pytest

@pytest.mark.fp8
def test_gemm_fprop_of_team(target):
    assert target.name == "torch"
"""
CLOCK = """
import os
from te_conformance.timing import timer
timer.measure = lambda *args: timer.Timing([float(os.environ["MS"]) / 1000] * 20, None)
"""
ON_A_CPU = {
    "FP8_ARGS": "--checks=test_team.py -p clock --cpu --target=torch",
    "FP8_REQUIRE": "",
    "FP8_EACH_CHANGE": "-k gemm_fprop",
    "FP8_EACH_NIGHT": "-k gemm_fprop",
}


def github():
    workflow = yaml.safe_load((ROOT / "ci/github.yml").read_text())
    install, *steps = (step["run"] for step in workflow["jobs"]["fp8"]["steps"] if "run" in step)
    return workflow["env"] | {"FP8_ACCEPT": False}, install, steps


def gitlab():
    pipeline = yaml.safe_load((ROOT / "ci/gitlab-ci.yml").read_text())
    return pipeline["variables"], *pipeline["fp8"]["before_script"], pipeline["fp8"]["script"]


def git(folder, *args):
    identity = ["-c", "user.name=test", "-c", "user.email=test@localhost"]
    subprocess.run(["git", "-C", folder, *identity, *args], check=True, capture_output=True)


def published(folder):
    """This checkout as it is now, at a tag of a repository of its own."""
    for name in ("suite", "baselines"):
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, folder)
    for command in (["init"], ["add", "."], ["commit", "-m", "release"], ["tag", "pinned"]):
        git(folder, *command)
    return f"git+file://{folder}@pinned"


def container(folder):
    """A Python that has torch and the requirements, and not this checkout."""
    venv.create(folder, symlinks=True)
    outer = [path for path in sys.path if Path(path).name == "site-packages"]
    [packages] = site.getsitepackages([str(folder)])
    Path(packages, "outer.pth").write_text("\n".join(outer))
    pip = folder / "bin/pip"
    pip.write_text('#!/bin/sh\nexec "${0%/*}/python" -m pip "$@"\n')
    pip.chmod(0o755)
    return {"PATH": f"{folder / 'bin'}:/usr/bin:/bin", "PYTHONPATH": "."}


class Team:
    def __init__(self, folder, template):
        self.repository, self.summary = folder / "trainer", folder / "summary"
        self.repository.mkdir()
        git(self.repository, "init")
        (self.repository / "test_team.py").write_text(OWN_CHECK)
        (self.repository / "clock.py").write_text(CLOCK)
        settings, self.install, self.steps = template()
        given = {name: str(value).replace("False", "false") for name, value in settings.items()}
        self.env = {**os.environ, **given, **ON_A_CPU, **container(folder / "python")}
        self.env["GITHUB_STEP_SUMMARY"] = str(self.summary)

    def shell(self, *steps, **env):
        self.summary.write_text("")
        command = ["bash", "-eo", "pipefail", "-c"]
        options = {"cwd": self.repository, "env": self.env | env, "text": True}
        done = [subprocess.run([*command, step], capture_output=True, **options) for step in steps]
        said = "".join(step.stdout + step.stderr for step in done) + self.summary.read_text()
        return not any(step.returncode for step in done), said

    def job(self, nightly, ms=1):
        shutil.rmtree(self.repository / "report", ignore_errors=True)
        return self.shell(*self.steps, NIGHTLY=str(nightly).lower(), MS=str(ms))


@pytest.mark.parametrize("template", [github, gitlab])
def test_good_nights_make_a_baseline_that_gates_pull_requests(tmp_path, template):
    team = Team(tmp_path, template)
    passed, said = team.shell(team.install)
    assert (passed, "Set FP8_SUITE" in said) == (False, True), said
    passed, said = team.shell(team.install, FP8_SUITE=published(tmp_path / "suite"))
    assert passed, said
    where = team.shell("python -c 'import te_conformance as t; print(t.__file__)'")[1]
    assert where.startswith(str(tmp_path / "python"))

    for left in (4, 3, 2, 1):
        passed, said = team.job(nightly=True)
        assert (passed, f"Good nights still needed: {left}" in said) == (True, True), said
    passed, said = team.job(nightly=True)
    assert (passed, "Now commit `FP8_REQUIRE_BASELINE: true`" in said) == (True, True), said
    assert "test_gemm_fprop_of_team" in (team.repository / "report/results.json").read_text()

    team.env["FP8_REQUIRE_BASELINE"] = "true"
    passed, said = team.job(nightly=False)
    assert passed, said
    passed, said = team.job(nightly=False, ms=3)
    assert (passed, "+200%" in said) == (False, True), said
    shutil.rmtree(team.repository / "fp8-state/baselines")
    passed, said = team.job(nightly=False)
    assert (passed, "--require baseline: there is no" in said) == (False, True), said
