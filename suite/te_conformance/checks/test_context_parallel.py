"""Attention that is split over the ranks by position is as accurate as attention on one rank."""

from typing import Any

import pytest

from te_conformance.checks.marks import uses
from te_conformance.judge.measure import Expectations
from te_conformance.spec import BF16, Precision
from te_conformance.spec.attention import Batch, Call, Core
from te_conformance.targets.base import Parts
from te_conformance.workloads.attention import context_parallel
from te_conformance.workloads.attention.context_parallel import CHUNKS
from te_conformance.workloads.distributed.ranks import Ranks

pytestmark = [pytest.mark.te, pytest.mark.fp8, pytest.mark.distributed, pytest.mark.full]

GROUPED = Core()
ANY = ("p2p", "all_gather", "a2a")
PACKED, PADDED = Batch("thd", (64, 32, 48)), Batch("thd", (61, 30, 47), CHUNKS)
# With the values of `cp_comm_type` that take the call.
CASES: dict[str, tuple[Core, Call, tuple[str, ...]]] = {
    **{
        f"{layout}_{mask}": (GROUPED, Call(Batch(layout, (64, 64, 64)), mask), ANY)
        for layout in ("sbhd", "bshd")
        for mask in ("causal", "no_mask")
    },
    "one_sequence": (Core(kv_heads=4), Call(Batch("bshd", (128,)), "causal"), (*ANY, "a2a+p2p")),
    "window": (GROUPED, Call(Batch("bshd", (64, 64)), "causal", window=(21, 0)), ANY[1:]),
    "narrow_values": (
        Core(channels=128, kv_heads=4),
        Call(Batch("sbhd", (64, 64)), "causal"),
        ANY[:1],
    ),
    **{
        f"{name}_{mask}": (GROUPED, Call(batch, mask), ANY)
        for name, batch in {"packed": PACKED, "padded": PADDED}.items()
        for mask in ("padding_causal", "padding")
    },
}


def cases() -> list[Any]:
    return [
        pytest.param(core, call, exchange, id=f"{exchange}-{name}")
        for name, (core, call, exchanges) in CASES.items()
        for exchange in exchanges
    ]


@uses(Parts)
@pytest.mark.parametrize("precision", [BF16])
@pytest.mark.parametrize(
    "backend", ["fused", pytest.param("flash", marks=pytest.mark.only_on("cuda"))]
)
@pytest.mark.parametrize(("core", "call", "exchange"), cases())
def test_attention_split_over_ranks_matches_the_reference(
    target: Parts,
    ranks: Ranks,
    core: Core,
    call: Call,
    exchange: str,
    backend: str,
    precision: Precision,
    seed: int,
    expect: Expectations,
) -> None:
    expect(
        *context_parallel.compare(target, ranks, (core, call, precision, seed), backend, exchange)
    )
