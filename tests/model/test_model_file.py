"""The model file, and what the checks and the verdict make of its layers."""

import json

import pytest
from test_configs import CONFIGS

from machines import H100, MACHINES
from support import ROOT
from te_conformance.capture.logs import representative
from te_conformance.plugin.model_cases import ModelCases
from te_conformance.report import models
from te_conformance.spec.models import SizedRow
from te_conformance.store import configs
from te_conformance.store.files import BadFile
from te_conformance.store.models import Model
from te_conformance.store.results import Check

LAYER = {"name": "up", "module": "Linear", "in_features": 64, "out_features": 96, "tokens": 32}


def content(*layers):
    layers = [LAYER | {"recipe": "delayed"} | layer for layer in layers]
    return {"format": "te-conformance model", "version": 1, "name": "ours", "layers": layers}


def model(*layers):
    return Model.model_validate(content(*layers))


def test_the_table_sums_the_flops_once(monkeypatch):
    sums = []
    monkeypatch.setattr(Model, "flops", property(lambda model: sums.append(1) or 1e9))
    assert (len(models.described(model(*[{}] * 50))), len(sums)) == (52, 1)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_windows_may_save_it(tmp_path, encoding):
    path = tmp_path / "ours.json"
    path.write_text(json.dumps(content({"tokens": 32.0}), indent=1), encoding, newline="\r\n")
    assert configs.load(path) == model({})


@pytest.mark.parametrize(
    ("edited", "message"),
    [
        (content({}) | {"version": 3}, "its format is version 3"),
        (content({"in_feature": 3}), "layers > 0 > in_feature: Extra inputs"),
        (content({"tokens": 10**15}), "tokens: Input should be less"),
        (content({"recipe": "fp8"}), "unknown recipe 'fp8'"),
        (content({"options": {"bias": "false"}}), "bias should be True or False, not 'false'"),
        (content({"options": {"amax_history_len": 10**9}}), "should be 1 to 65536"),
        (content({"experts": 8}), "only a GroupedLinear has experts"),
        (content({"name": "\x1b[2J"}), "control character"),
        (content(*[{}] * 1001), "at most 1000 items"),
    ],
)
def test_a_bad_edit_is_named(tmp_path, edited, message):
    (tmp_path / "ours.json").write_text(json.dumps(edited))
    with pytest.raises(BadFile, match=message):
        configs.load(tmp_path / "ours.json")


def test_every_part_of_a_layer_is_in_its_key():
    edits = [
        *({name: 128} for name in ("in_features", "out_features", "tokens")),
        *({"module": name} for name in ("LayerNormLinear", "LayerNormMLP", "GroupedLinear")),
        *({"options": {name: 2}} for name in ("margin", "amax_history_len")),
        {"module": "GroupedLinear", "experts": 2},
        {"module": "LayerNormMLP", "options": {"activation": "swiglu"}},
        {"module": "LayerNormMLP", "options": {"normalization": "RMSNorm"}},
        {"options": {"bias": False}},
        {"options": {"fp8_format": "E4M3"}},
        {"recipe": "current"},
        {"dtype": "fp16"},
        {},
    ]
    assert len({str(layer.sized()) for layer in model(*edits).layers}) == len(edits)


def test_options_become_rows_or_are_said_to_be_unchecked():
    options = {"bias": False, "checkpoint": True, "make_graphed_callables": True, "tp_size": 4}
    [layer] = model({"options": options | {"margin": 1}}).layers
    rows = [str(row) for row in layer.rows()]
    assert rows == ["Linear-delayed-bias:False+checkpoint", "Linear-delayed-make_graphed_callables"]
    assert layer.unchecked == ["tp_size:4"]
    sized = layer.at_its_size(layer.rows()[0])
    assert (str(sized), SizedRow.parse(str(sized))) == (f"{rows[0]}/64x96x32", sized)


def test_a_file_of_version_1_still_loads():
    ours = configs.load(ROOT / "tests/data/model-1.json")
    assert (ours.version, ours.observed, ours.other_calls[0].module) == (
        1,
        None,
        "DotProductAttention",
    )
    assert {layer.name for layer in ours.layers} == {"up", "mlp", "experts", "norm", "head"}


def test_the_checked_share_counts_flops_and_names_the_rest():
    ours = model({"calls": 3}, {"name": "down", "in_features": 96, "out_features": 64})
    checks = [
        Check(
            name=models.GEMM_CHECK,
            target="te",
            parameters=str(layer.sized()),
            kind="numerics",
            outcome=outcome,
            seconds=0,
        )
        for layer, outcome in zip(ours.layers, ["passed", "skipped"], strict=True)
    ]
    wanted = "75% of its GEMM FLOPs checked on te; not checked: down"
    assert models.checked(ours, checks, "te", 128) == wanted
    assert models.checked(ours, checks, "torch", 128).startswith("0% ")


@pytest.mark.parametrize(
    ("machine", "wanted"),
    [
        (H100, []),
        (MACHINES["MIG"], ["output is too big for this GPU"]),
        (MACHINES["no driver"], ["output is too big for a CPU"]),
    ],
    ids=["H100", "MIG", "CPU"],
)
def test_a_layer_that_is_too_big_is_skipped_by_name(machine, wanted):
    cases = ModelCases([configs.derive(CONFIGS["Llama 3 8B"], configs.Job())], machine)
    assert [case.skip for case in cases.values("model_gemm").values() if case.skip] == wanted


def test_token_counts_collapse_and_keep_their_calls():
    assert representative({16: 1, 48: 2}) == {16: 1, 48: 2}
    assert representative(dict.fromkeys([16, 32, 400, 416, 512, 4096], 1)) == {
        16: 2,
        400: 3,
        4096: 1,
    }
