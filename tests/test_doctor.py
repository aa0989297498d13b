"""`te-conformance doctor`, on installs that are broken in known ways."""

import json

import pytest

from support import command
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


def test_a_te_that_does_not_import_is_explained_and_torch_is_still_tried(tmp_path):
    code = "import os; os.getenv('NVTE_FUSED_ATTN'); raise ImportError('undefined symbol: _ZN3c10')"
    install(tmp_path, "transformer_engine", code)
    install(tmp_path, "transformer_engine_torch", "", version="2.8.0")
    status, found = doctor(tmp_path, NVTE_FUSED_ATTN="1", NVTE_FUSED="1", NVTE_HISTORY_LEN="8")
    assert status == 1
    assert "built for another torch" in found["Transformer Engine"]["advice"]
    assert "differ in version" in found["TE's packages"]["advice"]
    assert {name for name in found if name.startswith("NVTE")} == {"NVTE_FUSED", "NVTE_HISTORY_LEN"}
    assert found["torch: delayed"]["detail"] == "works, emulated"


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
    ],
)
def test_known_install_failures(error, advice):
    assert advice in likely_cause(error)
