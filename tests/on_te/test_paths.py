"""The stand-in refuses what cuBLAS refuses, and TE takes the paths that it takes on a GPU.

They need `ci/te-on-cpu 2.21.0 --card=h100 tests/on_te`.
"""

import pytest
import torch

from simulated_gpu import graphs
from simulated_gpu.cards import CARD
from support import needs_newest_te
from te_conformance.spec import BF16
from te_conformance.spec.attention import Batch, Call, Core
from te_conformance.spec.grid import Row
from te_conformance.targets.te import TeTarget
from te_conformance.workloads.attention import dot_product
from te_conformance.workloads.grid.pairs import judge_row

pytestmark = [needs_newest_te, pytest.mark.skipif(CARD is None, reason="it needs --card=h100")]


@pytest.fixture
def te():
    return TeTarget(torch.device("cuda"))


def missed(target, row):
    return [str(measure) for measure in judge_row(target, Row.parse(row), 0) if not measure.passed]


@pytest.mark.parametrize(
    ("row", "rule"),
    [
        ("ops.GroupedLinear-block_scaling", "needs the split accumulator"),
        ("Linear-current-backward_override:high_precision+torch.autocast", "have one type"),
        ("ops.Linear-current-params_dtype:float32+AddExtraInput", "takes no FP32 bias"),
    ],
)
def test_gemms_that_cublas_refuses_raise_as_tes_cpp_does(te, row, rule):
    with pytest.raises(RuntimeError, match=rf"^\S+:\d+ in function \w+: Unable to find .*{rule}"):
        missed(te, row)


@pytest.mark.parametrize("recipe", ["bf16", "current"])
@pytest.mark.parametrize(("cublas", "is_grouped"), [((13, 1), False), ((13, 6), True)])
def test_a_newer_cublas_takes_grouped_tensors(te, monkeypatch, recipe, cublas, is_grouped):
    from te_stand_in import extension, grouped

    for part in (extension, grouped):
        monkeypatch.setattr(part, "CUBLAS", cublas)
    before = grouped.LAUNCHES.total()
    assert missed(te, f"ops.GroupedLinear-{recipe}") == []
    assert (grouped.LAUNCHES.total() > before) == is_grouped


def test_flash_attention_runs_and_a_wrong_one_is_caught(te, monkeypatch):
    from te_stand_in import flash

    def passes():
        with te.attention_backend("flash"):
            measures = dot_product.compare(
                te, Core(), [Call(Batch("sbhd", (64,)), "causal")], BF16, 0
            )
        return all(measure.passed for measure in measures)

    assert passes()
    softmax = flash._softmax
    monkeypatch.setattr(flash, "_softmax", lambda q, *a, **k: softmax(q * 1.1, *a, **k))
    assert not passes()


def test_graphs_are_replayed_in_the_order_of_their_capture(te, monkeypatch):
    captured, replayed = [], []

    def noting(method, notes):
        return lambda graph: (notes.append(graph), method(graph))[1]

    monkeypatch.setattr(graphs.Graph, "capture", noting(graphs.Graph.capture, captured))
    monkeypatch.setattr(graphs.Graph, "replay", noting(graphs.Graph.replay, replayed))
    row = "Linear-current-make_graphed_callables+fuse_wgrad_accumulation+delay_wgrad_compute"
    assert missed(te, row) == []
    assert (len(captured), replayed) == (6, captured * 3)
