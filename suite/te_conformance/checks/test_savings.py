"""FP8 and the options that exist to save memory or time do save it. All is counted, not timed."""

from itertools import product
from typing import Any

import pytest
import torch

from te_conformance.checks.marks import uses
from te_conformance.judge.measure import Expectations, Measure
from te_conformance.machine import memory
from te_conformance.spec import RECIPES
from te_conformance.spec.grid import PRECISIONS, Row
from te_conformance.spec.options import ATTENDING, GEMMS, MODULES, NORMS, OPS
from te_conformance.store.results import Evidence
from te_conformance.targets.base import Parts
from te_conformance.workloads.distributed.ranks import Ranks
from te_conformance.workloads.savings import footprints, shards, work

pytestmark = [pytest.mark.te, pytest.mark.fp8, uses(Parts), pytest.mark.filterwarnings("ignore")]

ON_GPU = pytest.mark.only_on("cuda")
CASTING = (*GEMMS, *OPS)
# It takes its group sizes as a tensor, and reads them on the host.
WITHOUT_WAITS = [module for module in MODULES if module != "ops.GroupedLinear"]
OFFLOAD = "get_cpu_offload_context+tokens:2048"
QUICK = {
    *("Linear-bf16", "Linear-delayed", "Linear-current", f"Linear-bf16-{OFFLOAD}"),
    *("Linear-delayed-is_first_microbatch", "Linear-delayed-quantized_model_init"),
}


def rows(modules: Any, recipes: Any, *options: str) -> list[Any]:
    """Each combination that the grid's table allows."""
    named = product(modules, recipes, options or [""])
    found = (Row(module, recipe).only(names.split("+")) for module, recipe, names in named)
    return [
        pytest.param(
            row,
            marks=[pytest.mark.full] * (str(row) not in QUICK)
            + [ON_GPU] * row.has("get_cpu_offload_context"),
        )
        for row in found
        if not row.problem()
    ]


@pytest.mark.state
@pytest.mark.parametrize(
    "layer",
    [
        *rows([*CASTING, *ATTENDING], PRECISIONS),
        *rows(NORMS, ["bf16"]),
        *rows(CASTING, PRECISIONS, "quantized_model_init", "frozen:matrices"),
        *rows(GEMMS, ["bf16", "delayed", "mxfp8"], "checkpoint", OFFLOAD, "is_first_microbatch"),
        *rows(GEMMS, ["bf16", "current"], "fuse_wgrad_accumulation", "LayerNormMLP.checkpoint"),
        *rows(GEMMS, RECIPES[1:], "save_original_input"),
        *rows(OPS[:2], ["current"], "checkpoint", OFFLOAD, "cache_quantized_input"),
        *rows(ATTENDING, ["bf16"], "checkpoint", "checkpoint_core_attention"),
    ],
)
def test_a_layer_holds_only_what_it_needs(
    target: Parts, layer: Row, evidence: Evidence, expect: Expectations
) -> None:
    row = footprints.sized(layer)
    held = footprints.of_a_row(target, row)
    evidence.memory.append(footprints.recorded(f"{row.module}, {footprints.SHAPE}", row, held))
    expect(*footprints.judge(row, held, with_peak=target.device.type == "cuda"))


@ON_GPU  # torch's count of a CPU's bytes misses what gloo's threads free.
@pytest.mark.distributed
@pytest.mark.full
@pytest.mark.parametrize(
    ("split", "layer"),
    [
        pytest.param(split, *row.values)
        for split, found in {
            "sequence": rows(GEMMS[:2], PRECISIONS),
            "fsdp": rows(GEMMS[:3], ["bf16", "current", "mxfp8"], "", "quantized_model_init"),
        }.items()
        for row in found
    ],
)
def test_a_rank_holds_only_its_share(
    target: Parts, ranks: Ranks, split: str, layer: Row, expect: Expectations
) -> None:
    expect(*shards.judge(target, ranks, layer, split))


@pytest.mark.state
@pytest.mark.full
@pytest.mark.parametrize(
    ("options", "needed"),
    [
        pytest.param({}, 4 + 4 + 4, id="fp32"),
        pytest.param({"store_param_remainders": True}, 2 + 4 + 4, id="remainders"),
        pytest.param({"master_weight_dtype": torch.half}, 2 + 4 + 4, id="fp16_masters"),
        *(
            pytest.param(
                dict.fromkeys(["exp_avg_dtype", "exp_avg_sq_dtype"], dtype),
                4 + 2 * dtype.itemsize,
                id=f"{name}_moments",
            )
            for name, dtype in {
                "bf16": torch.bfloat16,
                "fp16": torch.half,
                "fp8": torch.uint8,
            }.items()
        ),
    ],
)
def test_optimizer_state_takes_the_bytes_of_its_dtypes(
    target: Parts, options: dict[str, Any], needed: int, expect: Expectations
) -> None:
    def kept(elements: int) -> int:
        parameter = torch.ones(elements, dtype=torch.bfloat16, device=target.device)
        parameter.requires_grad_().grad = torch.ones_like(parameter)
        adam = target.part("FusedAdam", *options)([parameter], master_weights=True, **options)
        return memory.usage(lambda: (adam.step(), adam.step()), target.device).kept

    _, small, large = map(kept, (2**16, 2**16, 2**17))
    why = "a master weight and two moments; a needless copy would take a byte or more"
    got = (large - small) / 2**16
    expect(Measure("bytes of state for each parameter", got, why, high=needed + 0.5, best=needed))


@pytest.mark.state
@pytest.mark.full
@pytest.mark.parametrize(
    "repeats",
    [pytest.param(10, marks=pytest.mark.only_on("cpu")), pytest.param(500, marks=ON_GPU)],
)
@pytest.mark.parametrize(
    "layer",
    [
        *rows(["Linear"], PRECISIONS),
        *rows(["GroupedLinear", "TransformerLayer", "ops.Sequential"], ["delayed"]),
    ],
)
def test_host_memory_does_not_grow(
    target: Parts, layer: Row, repeats: int, seed: int, expect: Expectations
) -> None:
    expect(*work.host_growth(target, layer, seed, repeats))


@pytest.mark.state
@pytest.mark.parametrize(
    "layer", rows(CASTING, RECIPES, "", "frozen:matrices", "input_without_grad")
)
def test_every_quantized_copy_is_read(
    target: Parts, layer: Row, seed: int, expect: Expectations
) -> None:
    expect(*work.unread_copies(target, layer, seed))


@pytest.mark.state
@pytest.mark.parametrize(
    "layer",
    rows(GEMMS, RECIPES, "is_first_microbatch", "make_graphed_callables+is_first_microbatch"),
)
def test_a_cached_weight_is_not_cast_again(
    target: Parts, layer: Row, seed: int, expect: Expectations
) -> None:
    expect(*work.cache_use(target, layer, seed))


@ON_GPU
@pytest.mark.state
@pytest.mark.parametrize(
    "layer",
    [
        *rows(WITHOUT_WAITS, PRECISIONS),
        *rows(GEMMS[:3], ["delayed"], "is_first_microbatch", "quantized_model_init", "checkpoint"),
    ],
)
def test_a_step_never_waits_for_the_device(
    target: Parts, layer: Row, seed: int, expect: Expectations
) -> None:
    expect(work.waits(target, layer, seed))
