"""`run --model`, end to end on the `torch` target. The clock is scripted."""

import json
from pathlib import Path

import pytest
import torch
from test_model_file import content, model

from support import run_pytest
from te_conformance.store import results
from te_conformance.targets.scaled_mm import TorchTarget
from te_conformance.workloads.modules import linear_gemms, model_layers

SMALL = Path(__file__).with_name("configs") / "small.json"
OURS = content({"name": "<b>up", "calls": 3}, {"name": "down", "in_features": 96, "recipe": None})


def taking(fp8_ms):
    return f"""
from te_conformance.plugin import timed
from te_conformance.timing import timer
def measure(workload, *args, original=timed.measure):
    ms = {fp8_ms} if workload.precision.recipe else 2
    timer.measure = lambda *args: timer.Timing([ms / 1000] * 20, None)
    return original(workload, *args)
timed.measure = measure
"""


def test_a_models_layers_are_timed_reported_and_compared(tmp_path):
    def run(*args, fp8_ms=1):
        given = (f"--model={tmp_path / 'ours.json'}", f"--baselines={tmp_path}", "--target=torch")
        selection = ("-m", "model or benchmark", *args)
        return run_pytest(tmp_path, *given, *selection, plugin=taking(fp8_ms))

    (tmp_path / "ours.json").write_text(json.dumps(OURS))
    saved = run("--save-baseline", f"--report={tmp_path / 'report'}")
    assert "target torch: 5 passed, 0 failed (3 benchmark, 2 numerics)" in saved.output
    assert "model ours: 100% of its GEMM FLOPs checked on torch\n" in saved.output
    assert "model ours: 1.60x the speed of BF16 on torch, over 2 of its 2 layers" in saved.output
    assert "leaves out communication" in saved.output
    assert [layer.ms for layer in results.load(tmp_path / "report").ending.layers] == [1, 2]
    page = (tmp_path / "report/report.html").read_text()
    assert ("<td>&lt;b&gt;up</td>" in page, "<td>1.60x speed</td>" in page) == (True, True)

    # One layer is slower, and the other has a new shape.
    edited = OURS | {"layers": [OURS["layers"][0], OURS["layers"][1] | {"tokens": 64}]}
    (tmp_path / "ours.json").write_text(json.dumps(edited))
    compared = run("--benchmark-compare", fp8_ms=2)
    assert (compared.status, compared.count("failures")) == (1, 1), compared.output
    assert "speed: 1 same, 1 slower, 1 no baseline" in compared.output
    assert f"--model={tmp_path / 'ours.json'}" in compared.output
    assert "measured in 2 processes" in compared.output
    assert "vanished" not in compared.output


FP8_AND_HEAD = ({"tokens": 100}, {"name": "head", "tokens": 100, "recipe": None})
TOO_BIG = {"in_features": 2**14, "out_features": 2**14}


@pytest.mark.parametrize(
    ("layers", "message"),
    [
        (FP8_AND_HEAD, "ours cannot run: up: delayed needs multiples of 16: pad tokens 100 to 112"),
        ([{}, {"name": "odd", "out_features": 100}], "ours cannot run: odd: delayed needs"),
        ([{"out_features": 100}], "pad out_features 100 to 112"),
        ([TOO_BIG, {"name": "head", "recipe": None}], "no FP8 layer of ours was checked"),
    ],
    ids=["tokens", "one layer", "all layers", "too big"],
)
def test_a_job_that_cannot_run_or_was_not_checked_fails(tmp_path, layers, message):
    (tmp_path / "ours.json").write_text(json.dumps(content(*layers)))
    given = (f"--model={tmp_path / 'ours.json'}", "--target=torch")
    run = run_pytest(tmp_path, *given, "-m", "model and numerics")
    assert (run.status, message in run.output, "FAILED on" in run.output) == (1, True, True)


def test_each_of_several_models_must_be_checked(tmp_path):
    (tmp_path / "big.json").write_text(json.dumps(content(TOO_BIG)))
    models = (f"--model={SMALL}", f"--model={tmp_path / 'big.json'}")
    run = run_pytest(tmp_path, *models, "--target=torch", "-m", "model and numerics")
    assert (run.status, run.count("failures")) == (1, 0), run.output
    assert "--model: no FP8 layer of ours was checked" in run.output
    assert "model llama: 100% of its GEMM FLOPs checked on torch, with 128 tokens" in run.output


@pytest.mark.parametrize(
    ("layer", "stops"),
    [
        ({"tokens": 24}, True),
        ({"tokens": 24, "options": {"no_grad": True}}, False),
        ({"tokens": 20, "options": {"no_grad": True}}, True),
        ({"tokens": 24, "out_features": 100, "options": {"no_grad": True}}, True),
        ({"tokens": 100, "module": "GroupedLinear", "experts": 3}, False),
    ],
)
def test_experts_are_padded_and_evaluation_needs_fewer_tokens(layer, stops):
    assert model(layer).layers[0].stops_the_job == stops


@pytest.fixture
def target(monkeypatch):
    monkeypatch.setattr(model_layers, "CORE", 128)
    monkeypatch.setattr(linear_gemms, "ELEMENTS_AT_ONCE", 1024)
    return TorchTarget(torch.device("cpu"))


WIDE = {"in_features": 128, "out_features": 384, "tokens": 384}
LAYERS = {
    "norm": WIDE | {"module": "LayerNorm", "out_features": 128},
    "normed": WIDE | {"module": "LayerNormLinear"},
    "gated": WIDE | {"module": "LayerNormMLP", "options": {"activation": "swiglu"}},
    "experts": WIDE | {"module": "GroupedLinear", "experts": 4},
}


@pytest.mark.parametrize("recipe", [None, "delayed", "mxfp8", "nvfp4"])
@pytest.mark.parametrize("layer", LAYERS.values(), ids=list(LAYERS))
def test_a_healthy_layer_passes(target, layer, recipe):
    sized = model(layer | {"recipe": recipe}).layers[0].sized()
    assert [str(m) for m in model_layers.judge_layer(target, sized, 0) if not m.passed] == []


def test_tf32_and_odd_sizes_are_no_fault(target, monkeypatch):
    def in_tf32(x, weight, bias=None, linear=torch.nn.functional.linear):
        cut = ((t.detach().view(torch.int32) & -(2**13)).view(t.dtype) for t in (x, weight))
        return linear(*(t + (c - t).detach() for t, c in zip((x, weight), cut, strict=True)), bias)

    monkeypatch.setattr(torch.nn.functional, "linear", in_tf32)
    odd = {"in_features": 100, "out_features": 777, "tokens": 99, "dtype": "fp32", "recipe": None}
    measures = model_layers.judge_gemms(target, model(odd).layers[0].sized(), 0)
    assert [str(measure) for measure in measures if not measure.passed] == []


@pytest.mark.parametrize("result", ["output", "grad(input)"])
@pytest.mark.parametrize("layer", LAYERS.values(), ids=list(LAYERS))
def test_wrong_rows_outside_the_core_fail(target, monkeypatch, layer, result):
    def spoiled(*args, run=model_layers._run):
        got = run(*args)
        got[result][16:32] = got[result][:16]
        return got

    monkeypatch.setattr(model_layers, "_run", spoiled)
    measures = model_layers.judge_layer(target, model(layer).layers[0].sized(), 0)
    assert not all(measure.passed for measure in measures)
