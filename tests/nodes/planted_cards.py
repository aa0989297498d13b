"""`health` names the right card for each kind of fault. Too long for CI: give pytest this file."""

import pytest
from test_nodes import health_finds, node  # noqa: F401

PERSISTENT = "wrong-persistent"


@pytest.mark.parametrize(
    ("args", "status", "cards"),
    [
        pytest.param(
            [],
            1,
            {
                "ok": None,
                "wrong_with_fast_accumulation": PERSISTENT,
                "wrong_with_bf16_output": PERSISTENT,
                "wrong_in_blocks": PERSISTENT,
                "wrong_in_bf16": PERSISTENT,
                "wrong_in_fp16": PERSISTENT,
                "wrong_in_tf32": PERSISTENT,
                "tile_left_unwritten": PERSISTENT,
            }.items(),
            id="modes",
        ),
        pytest.param(
            [],
            1,
            [
                *[("ok", None), ("flickering", None), ("capped", None), ("slow", "slow")],
                *[("narrow", "pcie-narrow"), ("one_bit_once", "wrong-transient")],
                ("hot", "throttled"),
            ],
            id="speed",
        ),
        pytest.param([], 1, [("crawling", "slow")], id="floor"),
        pytest.param([], 2, [("wrong_in_bf16", "wrong-everywhere")] * 2, id="software"),
        pytest.param(
            ["--soak=2s"],
            1,
            [
                *[("ok", None), ("ok", None), ("stuck_memory_bit", "wrong-memory")],
                *[("softmax_always_wrong", "bits"), ("link_flips_a_bit", "wrong-all-reduce")],
            ],
            id="burn_in",
        ),
    ],
)
def test_health_names(tmp_path, node, args, status, cards):  # noqa: F811
    found = health_finds(tmp_path, node(*[kind for kind, _ in cards]), "--within=14m", *args)
    assert found == (status, {index: code for index, (_, code) in enumerate(cards) if code})
