"""What runs, skips or is refused on each described machine."""

import json
from dataclasses import replace
from importlib import metadata

import pytest
from packaging.requirements import Requirement

from machines import H100, MACHINES
from support import ONE_CHECK, run_pytest
from te_conformance.machine.capabilities import WHY_NOT, notices, skip_reason
from te_conformance.machine.description import TeInstall

EVERYTHING = {"gpu", "te", "bf16", "fp8"}
HAS = {
    "no driver": {"bf16"},
    "no driver, TE": {"bf16"},
    "simulated": {"te", "bf16"},
    "V100": {"gpu", "te"},
    "A100": {"gpu", "te", "bf16"},
    "an A100 called H100": {"gpu", "te", "bf16"},
    "L4, old cuBLAS": {"gpu", "te", "bf16"},
    "TE absent": {"gpu", "bf16", "fp8"},
    "TE broken": {"gpu", "bf16", "fp8"},
} | dict.fromkeys(["L4", "H100", "MIG", "B200", "RTX 5090"], EVERYTHING)


def described(name):
    return f"import machines; machines.pretend({name!r})\n"


@pytest.mark.parametrize("name", HAS)
def test_capabilities(name):
    assert {c for c in EVERYTHING if WHY_NOT[c](MACHINES[name]) is None} == HAS[name]


@pytest.mark.parametrize(
    ("name", "markers", "reason"),
    [
        ("no driver", {"quantized", "bf16"}, None),
        ("no CPU GEMM", {"quantized"}, "has no FP8 GEMM for a CPU"),
        ("no driver", {"gpu"}, "on the CPU"),
        ("V100", {"bf16"}, "BF16 needs compute capability 8.0, and this GPU has 7.0"),
        ("A100", {"quantized"}, "FP8 needs compute capability 8.9, and this GPU has 8.0"),
        ("A100", {"fp8", "bf16", "te"}, None),
        ("L4, old cuBLAS", {"quantized", "te"}, "TE says: old CublasLt"),
        ("L4, old cuBLAS", {"quantized"}, None),
        ("H100", {"distributed"}, "two GPUs"),
    ],
)
def test_skip_reasons(name, markers, reason):
    found = skip_reason(MACHINES[name], markers)
    assert reason in found if reason else found is None


@pytest.mark.parametrize(("count", "skipped"), [(2, True), (3, False)])
def test_in_exclusive_process_mode_ranks_need_gpus_of_their_own(count, skipped):
    machine = replace(H100, gpu=replace(H100.gpu, exclusive=True), gpu_count=count)
    assert ("exclusive-process" in str(skip_reason(machine, {"distributed"}))) == skipped


def test_each_model_of_h100_has_a_baseline_file_of_its_own():
    models = {MACHINES[name].model for name in ("H100", "H100 PCIe", "H100 NVL", "MIG")}
    assert len(models) == 4
    assert MACHINES["no driver"].model == "cpu-some-cpu"


def test_ngc_versions_meet_the_requirements_and_get_no_notice():
    wanted = {r.name: r.specifier for r in map(Requirement, metadata.requires("te-conformance"))}
    assert wanted["torch"].contains(H100.torch)
    assert wanted["transformer-engine"].contains(H100.te.version)
    assert wanted["transformer-engine"].contains("2.1.0.dev0+abc")
    assert notices(H100) == []


def test_newer_releases_get_a_notice():
    newer = replace(H100, torch="2.17.0a0+abc.nv27.1", te=TeInstall("3.0.0"))
    assert [notice.split(" is ")[1][:5] for notice in notices(newer)] == ["newer", "newer"]


def test_without_fp8_the_fp8_checks_skip_and_the_others_run(tmp_path):
    run = run_pytest(tmp_path, "-k", "Linear-smallest", plugin=described("A100"))
    assert (run.status, run.count("skipped"), run.count("tests")) == (0, 4, 8)
    assert "skipped (4): FP8 needs compute capability 8.9, and this GPU has 8.0" in run.output
    assert "tested, but not in FP8" in run.output
    assert "FP8 tensor cores: not tested" in run.output


def test_a_run_that_skips_everything_is_not_green(tmp_path):
    run = run_pytest(tmp_path, "-m", "fp8 and (grid or training)", plugin=described("V100"))
    assert run.status == pytest.ExitCode.NO_TESTS_COLLECTED
    assert "NOTHING TESTED on Tesla V100" in run.output


@pytest.mark.parametrize(("name", "large"), [("H100", "batch32"), ("MIG", "batch4")])
def test_a_gpu_gets_the_standard_size_and_what_fits_its_memory(tmp_path, name, large):
    lister = (
        "import json\ndef pytest_collection_finish(session):\n"
        f"    json.dump([i.name for i in session.items], open({str(tmp_path / 'names')!r}, 'w'))"
    )
    run_pytest(tmp_path, "--co", "--level=full", plugin=described(name) + lister)
    names = " ".join(json.loads((tmp_path / "names").read_text()))
    assert "test_fp8_tracks_bf16[te-bf16_delayed_hybrid-standard]" in names
    assert "[torch-step_standard_batch32-bf16]" in names
    assert names.count("step_large_") == names.count(f"step_large_{large}-") > 0
    assert "small]" not in names


@pytest.mark.parametrize(
    ("name", "args", "message"),
    [
        ("no driver", ["--require", "te"], "--require te: Transformer Engine is not installed"),
        ("no driver", ["--target", "te"], "--target te: Transformer Engine is not installed"),
        ("no driver", ["--require", "fp8"], "--require fp8: a CPU has no FP8 tensor cores"),
        ("simulated", ["--require", "gpu"], "--require gpu: this run is on the CPU"),
        ("simulated", ["--save-baseline"], "a simulated run has no timings"),
        ("TE broken", [], "Likely cause: TE's extension was built for another torch"),
        ("H100", ["--target", "tensorflow"], "invalid choice: 'tensorflow'"),
        ("H100", ["--level", "nightly"], "invalid choice: 'nightly'"),
        ("H100", ["--require", "tpu"], "'tpu'"),
    ],
)
def test_refusals_are_one_message(tmp_path, name, args, message):
    run = run_pytest(tmp_path, "-m", "fp8", *args, plugin=described(name))
    assert run.status == pytest.ExitCode.USAGE_ERROR
    assert run.output.count(message) == 1
    assert "Traceback" not in run.output


def test_a_broken_te_does_not_stop_a_run_that_names_another_target(tmp_path):
    run = run_pytest(tmp_path, *ONE_CHECK, "--target=torch", plugin=described("TE broken"))
    assert run.status == 0
    assert "Transformer Engine: not tested (Transformer Engine is installed but" in run.output
