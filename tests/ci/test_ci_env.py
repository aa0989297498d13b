"""`ci/env` and `ci/bring-up --wheels`, offline, on a small project and wheels made here."""

import json
import os
import re
import runpy
import shutil
import subprocess
import sys
import venv
import zipfile
from pathlib import Path

import packaging
import pip
import pytest

from support import ROOT


def wheel(folder, name, version, *requires, tag="py3-none-any"):
    info = f"{name}-{version}.dist-info"
    fields = ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}"]
    fields += [f"Requires-Dist: {line}" for line in requires]
    path = folder / f"{name}-{version}-{tag}.whl"
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr(f"{name}.py", f"print('{name} {version}')")
        archive.writestr(f"{info}/METADATA", "\n".join(fields))
        archive.writestr(f"{info}/WHEEL", f"Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: {tag}")
        archive.writestr(f"{info}/RECORD", "")
    return path


class Offline:
    """A machine with a checkout, a Python of its own, and no index but a folder of wheels."""

    def __init__(self, folder):
        self.folder, self.wheels = folder, folder / "wheels"
        self.wheels.mkdir()
        shutil.copytree(ROOT / "ci", folder / "ci")
        (folder / "suite").mkdir()
        (folder / "suite/te_conformance.py").write_text("print('the checkout')")
        venv.create(folder / "python", symlinks=True)
        self.site = next(folder.glob("python/lib/*/site-packages"))
        for package in (pip, packaging):
            (self.site / package.__name__).symlink_to(Path(package.__file__).parent)

    def requires(self, *lines):
        (self.folder / "pyproject.toml").write_text(f"dependencies = {json.dumps(lines)}\n")

    def has(self, name, version):
        with zipfile.ZipFile(wheel(self.folder, name, version)) as archive:
            archive.extractall(self.site)

    def run(self, *command, **variables):
        env = {
            "PATH": f"{self.folder}/python/bin:{os.environ['PATH']}",
            "PIP_NO_INDEX": "1",
            "PIP_FIND_LINKS": str(self.wheels),
            "PIP_CONFIG_FILE": os.devnull,
        }
        return subprocess.run(
            command, cwd=self.folder, env=env | variables, capture_output=True, text=True
        )


@pytest.fixture
def machine(tmp_path):
    return Offline(tmp_path)


def test_a_machine_that_has_everything_needs_neither_pip_nor_wheels(machine):
    machine.requires("torch>=2.7.0.dev0", "tomli; python_version < '3'")
    machine.has("torch", "2.7.0a0+79aa17489c.nv25.4")
    (machine.site / "pip").unlink()
    for command in (["ci/env", "te_conformance"], [".venv/bin/te-conformance"]):
        done = machine.run(*command)
        assert (done.stdout, done.stderr) == ("the checkout\n", "")


def test_only_what_is_missing_is_installed_whatever_the_image_pins(machine):
    machine.requires("old>=2", "enough>=1")
    for name in ("old", "enough"):
        machine.has(name, "1")
        wheel(machine.wheels, name, "2")
    (machine.folder / "pins.txt").write_text("old==1\nenough==1\n")
    assert machine.run("ci/env", "old", PIP_CONSTRAINT="pins.txt").stdout == "old 2\n"
    again = machine.run("ci/env", "enough")
    assert (again.stdout, again.stderr) == ("enough 1\n", "")
    assert machine.run("python", "-m", "old").stdout == "old 1\n"


def test_torch_is_never_replaced_and_bring_up_stops_at_once(machine):
    machine.requires("torch>=2.7")
    machine.has("torch", "2.6")
    wheel(machine.wheels, "torch", "2.7")
    done = machine.run("ci/bring-up", "out", WHEELS="wheels")
    assert (done.returncode, done.stdout) == (1, "")
    assert "pip could not install" in done.stderr


def test_te_finds_pips_cuda_libraries_where_it_looks(machine):
    machine.requires()
    look = "import os, sysconfig; print(*os.listdir(sysconfig.get_path('purelib') + '/nvidia/lib'))"
    (machine.folder / "suite/look.py").write_text(look)
    (libraries := machine.site / "nvidia/lib").mkdir(parents=True)
    for version in ("9", "10"):  # The second is an upgrade.
        machine.has("nvidia_cudnn", version)
        (library := libraries / f"libcudnn.so.{version}").touch()
        assert machine.run("ci/env", "look").stdout.split() == [library.name]
        library.unlink()


def test_wheels_are_collected_for_the_other_machine(machine):
    machine.requires("torch", "runner", "tomli; python_version < '3.9'")
    wheel(machine.wheels, "runner", "1", "backport; python_version < '3.9'", "docs; extra == 'a'")
    wheel(machine.wheels, "backport", "1", "native")
    wheel(machine.wheels, "tomli", "1")
    for arch in ("x86_64", "aarch64"):
        wheel(machine.wheels, "native", "1", tag=f"cp38-cp38-manylinux_2_24_{arch}")
    done = machine.run("ci/bring-up", "--wheels", "out", "3.8", ARCH="aarch64")
    assert done.returncode == 0, done.stderr
    assert sorted(os.listdir(machine.folder / "out")) == [
        "backport-1-py3-none-any.whl",
        "native-1-cp38-cp38-manylinux_2_24_aarch64.whl",
        "runner-1-py3-none-any.whl",
        "tomli-1-py3-none-any.whl",
    ]


def test_wheels_can_be_limited_to_what_is_missing(machine):
    machine.requires("small", "large")
    small = wheel(machine.wheels, "small", "1")
    machine.run("ci/bring-up", "--wheels", "out", "3.12", "small>=1")
    assert os.listdir(machine.folder / "out") == [small.name]


@pytest.mark.skipif(sys.version_info < (3, 11), reason="needs tomllib")
def test_the_requirements_are_read_as_a_toml_parser_reads_them():
    import tomllib

    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    requirements = runpy.run_path(str(ROOT / "ci/env"))["requirements"]
    for extra, lines in project["optional-dependencies"].items():
        assert requirements([extra]) == project["dependencies"] + lines
    with pytest.raises(SystemExit, match="no extra tset"):
        requirements(["tset"])


def test_the_templates_name_one_image():
    text = "".join(path.read_text() for path in (ROOT / "ci").iterdir() if path.is_file())
    assert len(set(re.findall(r"nvcr\.io/[\w/:.-]+", text))) == 1
