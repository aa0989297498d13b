"""A module works with what is around it: other modules, a KV cache, a logger and Megatron."""

from importlib.util import find_spec
from itertools import product

import pytest
import torch

from te_conformance.checks.cases import BACKENDS
from te_conformance.checks.marks import uses
from te_conformance.judge.measure import Expectations, Measure
from te_conformance.spec import BF16, CURRENT, DELAYED, Precision
from te_conformance.spec.grid import Row
from te_conformance.spec.options import ATTENDING, GEMMS
from te_conformance.spec.te_names import MEGATRON_IMPORTS, MEGATRON_KEYS
from te_conformance.targets.base import Parts
from te_conformance.workloads.attention import decoding
from te_conformance.workloads.grid.blocks import Block
from te_conformance.workloads.modules import chains, statistics
from te_conformance.workloads.modules.chains import Link

pytestmark = [
    pytest.mark.te,
    pytest.mark.fp8,
    pytest.mark.full,
    uses(Parts),
    pytest.mark.filterwarnings("ignore"),
]

TAKING_FP8 = ["Linear", "ops.Linear"]
CHAINS = [
    *product([Link("Linear"), Link("ops.Linear")], map(Link, ["LayerNormMLP", "GroupedLinear"])),
    *product(
        [Link("Linear", "fp8_output"), Link("LayerNormLinear", "fp8_output")], map(Link, TAKING_FP8)
    ),
    *product(map(Link, TAKING_FP8), [Link("Linear", "fp8_grad")]),
    (Link("Linear", "fp8_output"), Link("Linear", "fp8_grad")),
]


@pytest.mark.numerics
@pytest.mark.parametrize("precision", [DELAYED, CURRENT])
@pytest.mark.parametrize("links", CHAINS, ids=lambda links: "+".join(map(str, links)))
def test_a_chain_of_modules_errs_as_the_ideal_one_does(
    target: Parts, links: tuple[Link, Link], precision: Precision, seed: int, expect: Expectations
) -> None:
    expect(*chains.compare(target, links, precision, seed))


@pytest.mark.numerics
@pytest.mark.parametrize("paged", [False, True], ids=["whole", "paged"])
@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    "layer",
    [
        Row(module, "bf16").only(options)
        for module in ATTENDING
        for options in ([], ["num_gqa_groups:2", "rotary_pos_emb"], ["qkv_format:bshd"])
    ],
)
def test_decoding_with_a_kv_cache_matches_the_full_pass(
    target: Parts, layer: Row, backend: str, paged: bool, seed: int, expect: Expectations
) -> None:
    page = decoding.CAPACITY if backend == "flash" else 16
    with target.attention_backend(backend), torch.compiler.set_stance("force_eager"):
        expect(*decoding.compare(target, layer, page if paged else None, seed))


LOGGING = pytest.mark.skipif(
    not find_spec("nvdlfw_inspect"), reason="nvdlfw-inspect is not installed"
)


@LOGGING
@pytest.mark.state
@pytest.mark.parametrize(
    "layer", [Row(m, r, ("name:block",)) for m in GEMMS[:2] for r in ("bf16", "current", "mxfp8")]
)
def test_logging_statistics_changes_no_result(
    target: Parts, layer: Row, seed: int, expect: Expectations
) -> None:
    expect(*statistics.judge_results(target, layer, seed))


@LOGGING
@pytest.mark.state
@pytest.mark.parametrize("precision", [BF16, CURRENT])
def test_logged_statistics_match_float64(
    target: Parts, precision: Precision, seed: int, expect: Expectations
) -> None:
    expect(*statistics.judge_values(target, precision, seed))


@pytest.mark.state
@pytest.mark.parametrize("name", MEGATRON_IMPORTS)
def test_te_has_what_megatron_imports(target: Parts, name: str, expect: Expectations) -> None:
    why = "Megatron catches most failed imports, and then silently trains in another way"
    expect(Measure(f"{name} is there", target.has(name), why, low=1, best=1))


@pytest.mark.state
@pytest.mark.parametrize("module", MEGATRON_KEYS)
def test_a_checkpoint_has_the_keys_that_megatron_maps(
    target: Parts, module: str, expect: Expectations
) -> None:
    block = Block(target, Row(module, "bf16"), target.device, torch.bfloat16)
    keys = {key.removeprefix("inner.") for key in block.module.state_dict()}
    differing = sorted(keys ^ {*MEGATRON_KEYS[module], "_extra_state"})
    why = "Megatron's distributed checkpoints shard and rename each key by its name"
    expect(Measure("keys that differ", len(differing), why, high=0, where=", ".join(differing)))
