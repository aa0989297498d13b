"""The simulated card, and what a run on it may claim. `ci/cards` runs the checks on it."""

import re
from xml.etree import ElementTree

import pytest

from simulated_gpu.cards import CARDS
from support import ONE_CHECK, ROOT, outside_data, run_pytest
from te_conformance.store import results


def run_on(card, folder, *args, **options):
    return run_pytest(
        folder, "-psimulated_gpu.plugin", *args, cpu=False, SIMULATED_CARD=card, **options
    )


def test_it_behaves_as_cuda_does(tmp_path):
    run = run_on("b200", tmp_path, ROOT / "tests/card_behaviour.py")
    assert run.status == 0, run.output


def test_the_verdict_and_the_report_say_simulated(tmp_path):
    selection = ("-k", f"({ONE_CHECK[1]}) or torch-gemm_fprop", "--target=torch")
    run = run_on("h100-mig", tmp_path, *selection, f"--report={tmp_path}")
    assert run.status == 0, run.output
    assert "PASSED on simulated NVIDIA H100 80GB HBM3 MIG 1g.10gb" in run.output
    assert "FP8 tensor cores: not tested (this GPU is simulated)" in run.output
    assert "PASSED on simulated NVIDIA" in (tmp_path / "report.html").read_text()
    report = results.load(tmp_path)
    assert (report.setting.simulated, report.timings) == (True, [])


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["--require=gpu", "--require=fp8"], "gpu: this GPU is simulated; --require fp8: this GPU"),
        (["--require=gpus=1"], "only 0 visible"),
        (["--save-baseline"], "a simulated run has no timings"),
    ],
)
def test_it_meets_no_requirement_and_saves_no_baseline(tmp_path, args, message):
    run = run_on("h100", tmp_path, *ONE_CHECK, "--target=torch", *args)
    assert (run.status, message in run.output) == (pytest.ExitCode.USAGE_ERROR, True), run.output


def test_inductor_is_skipped_without_a_c_compiler(tmp_path):
    selection = ("--level=full", "--target=torch", "-k", "inductor-Linear")
    run = run_on("h100", tmp_path, *selection, CC="no-such-compiler")
    assert "skipped (1): Inductor cannot run: no C compiler" in run.output


IN_TEXT = [
    "Driver Version",
    "GPU Current Temp",
    "Average Power Draw",
    "Current Power Limit",
    r"\n    Clocks\n.*?SM",
    r"Max Clocks\n.*?SM",
]
IN_XML = [
    ["driver_version"],
    ["gpu/temperature/gpu_temp"],
    ["gpu/gpu_power_readings/average_power_draw", "gpu/gpu_power_readings/power_draw"],
    ["gpu/gpu_power_readings/current_power_limit"],
    ["gpu/clocks/sm_clock"],
    ["gpu/max_clocks/sm_clock"],
]


@pytest.mark.parametrize("name", [name for name, card in CARDS.items() if card.readings])
def test_nvml_answers_are_those_of_a_real_card(name):
    card = CARDS[name]
    dump, driver, *numbers = card.readings
    text = outside_data(f"nvml/{dump}").read_text()
    if dump.endswith(".xml"):
        root = ElementTree.fromstring(text)
        real = [next(filter(None, map(root.findtext, paths))).split()[0] for paths in IN_XML]
    else:
        real = [re.search(rf"{label} +: (\S+)", text, re.DOTALL)[1] for label in IN_TEXT]
    assert [real[0], *map(float, real[1:])] == [driver, *numbers]
    assert f"{card.memory_mib} MiB" in text
    assert card.name.partition(" MIG")[0] in text
