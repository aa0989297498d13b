"""The rules of thumb, as candidates and as starting points."""

import pytest

from te_conformance.audit import rules, search


@pytest.mark.parametrize(
    ("names", "head", "outer"),
    [
        ("stem.0 h.0.a h.0.b h.1.a h.10.a h.10.b out", "out", "h.0.a h.0.b h.10.a h.10.b"),
        (
            "h.0.experts.0 h.0.experts.1 h.1.experts.0 h.2.a",
            "",
            "h.0.experts.0 h.0.experts.1 h.2.a",
        ),
        ("0 2 4", "", "0 4"),
        ("fc1 fc2 fc3", "fc3", ""),
    ],
)
def test_finds_the_head_and_the_outer_blocks(names, head, outer):
    head, outer = set(head.split()), set(outer.split())
    found = rules.exceptions(dict.fromkeys(names.split(), 1))
    assert list(found.values()) == [set(), head, outer, head | outer]


def spends(harm):
    return lambda precisions: sum(harm[n] for n, p in precisions.items() if p == "fp8_current")


def best(estimated, real, flops, fitting=()):
    harm = {name: {"bf16": 0, "fp8_current": value} for name, value in estimated.items()}
    found = search.best(harm, flops, spends(real), dict.fromkeys(harm, "bf16"), fitting)
    return "".join(name for name, precision in found.items() if precision == "fp8_current")


def test_a_rule_that_fits_is_improved_on_where_the_estimates_mislead():
    estimated, real = (
        {"a": 0.1, "b": 0.5, "c": 0.5, "d": 0.05},
        {"a": 2, "b": 0.4, "c": 0.4, "d": 0},
    )
    flops = {"a": 1, "b": 2, "c": 2, "d": 3}
    rule = {"a": "bf16", "b": "fp8_current", "c": "fp8_current", "d": "bf16"}
    assert best(estimated, real, flops) == "d"
    assert best(estimated, real, flops, [rule]) == "bcd"


def test_one_large_layer_can_displace_small_ones():
    harm = {"a": 0.2, "b": 0.2, "h": 0.9}
    assert best(harm, harm, {"a": 1, "b": 1, "h": 4}) == "h"
