"""`te-conformance doctor`, on installs that are broken in known ways."""

import json
import sys
import sysconfig
from dataclasses import replace

import pytest

import fake_nvml
from machines import H100, MACHINES
from support import command
from te_conformance import cli
from te_conformance.doctor import trial
from te_conformance.doctor.findings import Finding
from te_conformance.machine import compilers
from te_conformance.machine.description import TeInstall
from te_conformance.machine.install_failures import likely_cause


def doctor(folder, *args, **variables):
    run = command(folder, "doctor", "--json", *args, CUDA_VISIBLE_DEVICES="", **variables)
    return run.status, {
        finding["subject"]: finding for finding in json.loads(run.output)["findings"]
    }


def install(folder, package, code, version="2.9.0"):
    (folder / package).mkdir()
    (folder / package / "__init__.py").write_text(code)
    (folder / f"{package}-{version}.dist-info").mkdir()
    (folder / f"{package}-{version}.dist-info/METADATA").write_text(
        f"Name: {package}\nVersion: {version}"
    )


@pytest.fixture
def said(monkeypatch):
    """The findings of steps that a test runs in its own process."""
    found = {}
    monkeypatch.setattr(trial, "_say", lambda finding: found.update({finding.subject: finding}))
    return found


def test_a_te_that_does_not_import_is_explained_and_torch_is_still_tried(tmp_path):
    code = "import os; os.getenv('NVTE_FUSED_ATTN'); raise ImportError('undefined symbol: _ZN3c10')"
    install(tmp_path, "transformer_engine", code)
    install(tmp_path, "transformer_engine_torch", "", version="2.8.0")
    status, found = doctor(tmp_path, NVTE_FUSED_ATTN="1", NVTE_FUSED="1", NVTE_HISTORY_LEN="8")
    assert status == 1
    assert "built for another torch" in found["Transformer Engine"]["advice"]
    assert "differ in version" in found["TE's packages"]["advice"]
    assert {name for name in found if name.startswith("NVTE")} == {"NVTE_FUSED", "NVTE_HISTORY_LEN"}
    for name in ("delayed", "attention", "LayerNorm", "RMSNorm", "LayerNormMLP"):
        assert found[f"torch: {name}"]["detail"] == "works, emulated"
    assert "C compiler" in found


@pytest.mark.parametrize(
    ("code", "detail"),
    [
        ("raise OSError('libcudnn.so.9: cannot open shared object file')", "OSError: libcudnn"),
        ("import ctypes; ctypes.string_at(0)", "crashed with SIGSEGV"),
        ("import time; time.sleep(600)", "hung for 5 s"),
    ],
)
def test_it_answers_when_torch_does_not_import(tmp_path, code, detail):
    install(tmp_path, "torch", code)
    status, found = doctor(tmp_path, "--timeout=5s")
    assert (status, found["torch"]["status"]) == (1, "broken")
    assert found["torch"]["detail"].startswith(detail)


def test_a_wrong_gemm_is_broken(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import faults.plugin")
    status, found = doctor(tmp_path, FAULT="scale_ignored")
    assert (status, found["torch: current"]["status"]) == (1, "broken")


def test_the_timeout_is_for_each_step(tmp_path, monkeypatch):
    (tmp_path / "slow.py").write_text(
        "import time\n"
        "for _ in range(8):\n"
        f"    print({trial.MARK!r} + '{{}}', flush=True)\n"
        "    time.sleep(0.3)\n"
    )
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setattr(trial, "__name__", "slow")
    assert cli.doctor.examine(timeout=2) == []


@pytest.mark.parametrize("recipes", [[], ["te: delayed", "torch: mxfp8"]])
def test_only_recipes_count_as_fp8(monkeypatch, capsys, recipes):
    subjects = ["te: attention", "te: LayerNorm", "te: LayerNormMLP", "Triton", *recipes]
    findings = [Finding(subject, "ok", "works") for subject in subjects]
    findings.append(Finding("torch: nvfp4", "ok", "works, emulated"))
    monkeypatch.setattr(cli.doctor, "examine", lambda timeout: findings)
    assert cli.main(["doctor", "--json"]) == 0
    answer = json.loads(capsys.readouterr().out)
    assert (answer["fp8"], answer["recipes"]) == (bool(recipes), recipes)


@pytest.mark.parametrize(
    ("machine", "te_compiles", "status"),
    [
        ("H100", "1", "broken"),
        ("H100", "0", "note"),
        ("TE absent", "1", "note"),
        ("no driver, TE", "1", "note"),
    ],
)
def test_no_compiler_is_breakage_where_te_compiles(monkeypatch, said, machine, te_compiles, status):
    monkeypatch.setenv("CC", "no-such-cc")
    monkeypatch.setenv("NVTE_TORCH_COMPILE", te_compiles)
    monkeypatch.setitem(sys.modules, "triton", None)
    monkeypatch.setattr(compilers, "try_inductor", lambda: "runs a function")
    trial._compilers(MACHINES[machine])
    assert said["C compiler"].status == status
    assert "install gcc" in said["C compiler"].advice
    on_gpu = {"Triton": status, "torch.compile": "ok"} if MACHINES[machine].gpu else {}
    assert {name: f.status for name, f in said.items()} == {"C compiler": status} | on_gpu


def test_a_compiler_without_pythons_headers(tmp_path, monkeypatch, said):
    trial._compilers(MACHINES["no driver"])
    if said["C compiler"].status != "ok":
        pytest.skip(said["C compiler"].detail)
    monkeypatch.setattr(sysconfig, "get_path", lambda *args: str(tmp_path))
    monkeypatch.delenv("CPATH", raising=False)
    trial._compilers(MACHINES["no driver"])
    assert "python3-dev" in said["C compiler"].advice


def examine_te(monkeypatch, te, **machine):
    monkeypatch.setattr("te_conformance.targets.te.probe", lambda has_gpu: te)
    trial._te(replace(H100, **machine))


@pytest.mark.parametrize(("version", "noted"), [("2.17.1", False), ("2.18.0+abc", True)])
def test_turning_nvrtc_off_is_noted_where_norms_need_it(monkeypatch, said, version, noted):
    monkeypatch.setenv("NVTE_DISABLE_NVRTC", "1")
    examine_te(monkeypatch, TeInstall(version))
    assert ("NVTE_DISABLE_NVRTC" in said) == noted


def test_turning_nvrtc_off_is_never_advised():
    error = "Could not find cuda_runtime.h in /usr. Disable NVRTC with NVTE_DISABLE_NVRTC=1."
    assert "NVTE_CUDA_INCLUDE_DIR" in likely_cause(error)
    assert "NVTE_DISABLE_NVRTC" not in likely_cause(error)


@pytest.mark.parametrize(
    ("core", "wanted", "torch_cuda", "advice", "mismatch"),
    [
        ("cu12", 13, "12.9", "install another release of TE", None),
        ("cu12", 12, "13.0", "built for CUDA 12 and torch for CUDA 13", "broken"),
        ("cu13", 13, "13.0", "LD_LIBRARY_PATH", None),
        (None, 13, "12.9", "built for CUDA 13 and torch for CUDA 12", None),
        (None, 13, None, "must both be built for CUDA 13", None),
        ("cu12", None, "13.0", "", "note"),
    ],
)
def test_a_te_for_another_cuda(monkeypatch, said, core, wanted, torch_cuda, advice, mismatch):
    packages = ["transformer-engine", *([f"transformer-engine-{core}"] if core else [])]
    monkeypatch.setattr(trial.installation, "_te_versions", lambda: dict.fromkeys(packages, "2.6"))
    error = f"OSError: libcublas.so.{wanted}: cannot open shared object file"
    te = TeInstall(import_error=error) if wanted else TeInstall("2.6.0")
    examine_te(monkeypatch, te, cuda=torch_cuda)
    assert advice in said["Transformer Engine"].advice
    assert getattr(said.get("TE's CUDA"), "status", None) == mismatch


@pytest.mark.parametrize(("driver", "upgrade"), [("12.8", True), ("13.0", False)])
def test_only_a_driver_for_an_older_major_cuda_is_blamed(monkeypatch, said, driver, upgrade):
    machine = replace(H100, gpu=None, unusable_gpu="no CUDA GPUs are available", cuda="13.4")
    monkeypatch.setattr("te_conformance.machine.detection.detect", lambda: machine)
    monkeypatch.setattr(trial.nvml, "driver_cuda", lambda: driver)
    trial._torch()
    assert ("upgrade the driver" in said["GPU"].advice) == upgrade


@pytest.mark.parametrize(
    ("error", "advice"),
    [
        ("ImportError: torch.so: undefined symbol: _ZN3c105ErrorC2", "another torch"),
        ("fatal error: cudnn.h: No such file or directory", "CPLUS_INCLUDE_PATH"),
        ("RuntimeError: Error when running CMake", "MAX_JOBS"),
        ("Failed to find nvcc", "CUDA_PATH"),
        ("Found empty `transformer-engine` meta package installed.", "empty meta package"),
        ("Transformer Engine package version mismatch.", "differ in version"),
        ("libcudnn_adv.so.9: cannot open shared object file", "CUDNN_PATH"),
        ("CalledProcessError: ldconfig -p | grep 'libnvrtc'", "LD_LIBRARY_PATH"),
        ("undefined symbol: cublasLtGroupedMatrixLayoutInit_internal", "nvidia-cublas"),
        ("CUDNN_STATUS_SUBLIBRARY_LOADING_FAILED", "mixed"),
        ("Multiple libcudart libraries found: libcudart.so.12", "two CUDA major"),
        ("Device compute capability 8.9 or higher required for FP8", "lacks the recipe"),
        ("MXFP8 is not supported on 12.0+ architectures yet.", "lacks the recipe"),
        ("Could not find cuda_runtime.h in", "NVTE_CUDA_INCLUDE_DIR"),
        ("OSError: libnccl.so.2: cannot open shared object file", "before TE"),
        ("InductorError: RuntimeError: Failed to find C compiler. Please specify via CC", "gcc"),
        ("InvalidCxxCompiler: No working C++ compiler found in config.cpp.cxx", "g++"),
        ("main.c:5:10: fatal error: Python.h: No such file or directory", "python3-dev"),
        ("fatal error: 'Python.h' file not found", "python3-dev"),
        (
            "Command '['gcc', '/tmp/cuda_utils.c', '-l:libcuda.so.1']' returned non-zero exit",
            "python3-dev",
        ),
        ("In file included from Python.h:8, cudnn.h:3\nError when running CMake", "MAX_JOBS"),
        ("TritonMissing: Cannot find a working triton installation.", "that torch requires"),
        ("ModuleNotFoundError: No module named 'triton'", "that torch requires"),
        ("AssertionError: libcuda.so cannot found!", "TRITON_LIBCUDA_PATH"),
        ("fatal error: cuda_runtime.h: No such file or directory", "CUDA_HOME"),
        ("NVRTC is disabled and this normalization build has no static", "unset NVTE_DISABLE"),
        ("Fused softmax RTC path is disabled. Set NVTE_DISABLE_NVRTC=0", "unset NVTE_DISABLE"),
        ("NVRTC Error: NVRTC_ERROR_COMPILATION", "same CUDA release"),
        ("CUDA Error: no kernel image is available for execution", "NVTE_CUDA_ARCHS"),
        ("CUDA driver version is insufficient for CUDA runtime version", "upgrade the driver"),
        ("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling cublasCreate", "memory is full"),
        ("cublaslt_gemm.cu: cuBLAS Error: the requested functionality is not supported", "refuses"),
        ("libtransformer_engine.so: undefined symbol: ncclCommWindowRegister", "CUDA library"),
        ("transformer_engine_torch.so: undefined symbol: nvte_quantize", "different builds"),
    ],
)
def test_known_install_failures(error, advice):
    assert advice in likely_cause(error)


@pytest.mark.parametrize(
    ("answers", "status", "detail"),
    [
        ({}, "ok", "40 C, 700.0 W limit"),
        ({"EnforcedPowerLimit": 500_000}, "note", "under the default 700 W"),
        ({"CurrentClocksEventReasons": 0x80}, "broken", "power brake"),
    ],
)
def test_each_gpus_power_and_throttling(monkeypatch, answers, status, detail):
    card = {"Count": 1, "HandleByIndex": "card", "HandleByUUID": "card", "UUID": "GPU-a"}
    readings = {"Temperature": 40, "EnforcedPowerLimit": 700_000}
    readings["PowerManagementDefaultLimit"] = 700_000
    fake_nvml.install(monkeypatch, DriverVersion="580.1", **card, **readings | answers)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    driver, gpu = trial.installation._driver()
    assert (driver.status, gpu.status, detail in gpu.detail) == ("ok", status, True)
