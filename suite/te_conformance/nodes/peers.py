"""Judges GPUs by their peers: whose wrong result it is, whose bits differ, and who is slow."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from te_conformance.nodes.findings import Finding
from te_conformance.nodes.summaries import Summary

T = TypeVar("T")

FEWEST_PEERS = 3
# One healthy fleet of 1,000 in 3,000 has a GPU five standard deviations out.
DEVIATIONS = 5.0
# No defect makes a GPU fast, so the fast side shows how long the noise's tails are. With normal
# noise and 1,000 GPUs this is five deviations too.
OVER_THIRD_FASTEST = 1.75
# Healthy H100s of one node can be 5% apart.
OVERALL_FLOOR = 0.08
# Six deviations of the widest healthy spread that is published, the L4's 3%.
WIDEST_HEALTHY = 0.20
# Two runs of one benchmark can be 10% apart, and a fleet has 100,000 timings. So a GPU that is slow
# only in part must be that slow in this many.
PARTLY_SLOW = {3: 0.15, 1: 0.40}

# Sustained TFLOP/s of large BF16 GEMMs at the default power limit, as sdcguard publishes them.
PUBLISHED_BF16 = {
    ("nvidia-h100-80gb-hbm3-132sm", "700 W"): 684,
    ("nvidia-h200-132sm", "700 W"): 670,
    ("nvidia-b200-148sm", "1000 W"): 1326,
    ("nvidia-l40s-142sm", "350 W"): 173,
    ("nvidia-l4-58sm", "72 W"): 54,
}
# Their shapes are not ours, and whole clusters differ by 13%.
SHARE_OF_PUBLISHED = 0.5
BF16_RATE = "torch soak TFLOP/s in BF16"

# Servers give these all their PCIe lanes. Smaller cards often sit in narrower slots.
_FULL_WIDTH = re.compile(r"-[ahb]\d00-")


def grouped(items: Iterable[T], key: Callable[[T], Hashable]) -> Iterable[list[T]]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return groups.values()


def wrong_results(runs: Sequence[Summary]) -> Iterator[tuple[Summary, Finding]]:
    """Runs with one seed multiply the same operands, so each is a rerun of the others."""
    for peers in grouped(runs, _arithmetic):
        # By check and place. The place "" is the whole fleet.
        right: dict[tuple[str, str], set[str]] = defaultdict(set)
        alike: dict[tuple[str, str, int], set[str]] = defaultdict(set)
        checks = {wrong.check for run in peers for wrong in run.wrong}
        for run, place in [(run, "") for run in peers] + [(run, run.node) for run in peers]:
            for check in checks & run.passed:
                right[check, place].add(run.card)
            for wrong in run.wrong:
                alike[wrong.check, place, wrong.signature].add(run.card)
        for run in peers:
            findings = []
            for check, detail, recurred, signature in run.wrong:
                sides = ((alike[check, at, signature], right[check, at]) for at in ("", run.node))
                if any(len(agreeing) > 1 and others <= agreeing for agreeing, others in sides):
                    code, detail = "wrong-everywhere", f"{check}: every GPU gets one wrong answer"
                elif recurred is False:
                    code, detail = "wrong-transient", f"{detail}; right when rerun"
                elif recurred and not right[check, ""] <= {run.card}:
                    code, detail = "wrong-persistent", f"{detail}; right on another GPU"
                else:
                    code = "wrong-result"
                findings.append(run.finding(code, detail))
            if findings:
                yield run, min(findings)


def other_bits(runs: Sequence[Summary]) -> Iterator[tuple[Summary, Finding]]:
    """A vote on each fingerprint. A GPU has one vote, however many runs it made."""
    for peers in grouped(runs, _arithmetic):
        odd: dict[tuple[int, str], list[str]] = defaultdict(list)
        ties: dict[tuple[int, ...], list[str]] = defaultdict(list)
        for key in sorted({key for run in peers for key in run.fingerprints}):
            voters = {i: r.fingerprints[key] for i, r in enumerate(peers) if key in r.fingerprints}
            if len({*voters.values()}) == 1:
                continue
            votes = Counter(bits for _, bits in {(peers[i].card, b) for i, b in voters.items()})
            (usual, most), (_, second) = votes.most_common(2)
            if most == second:
                ties[tuple(voters)].append(key)
                continue
            for index, bits in voters.items():
                if bits != usual:  # Two bad GPUs do not go wrong in the same way.
                    odd[index, "bits" if votes[bits] == 1 else "bits-shared"].append(key)
        for (index, code), keys in odd.items():
            detail = f"{len(keys)} result(s) differ from identical GPUs, first {keys[0]}"
            yield peers[index], peers[index].finding(code, detail)
        for indices, keys in ties.items():
            tied = [peers[index] for index in indices]
            nodes, count = {run.node for run in tied}, len({run.card for run in tied})
            detail = f"{count} GPU(s) disagree on {keys[0]}, with no majority"
            yield tied[-1], Finding("bits-tied", detail, nodes.pop() if len(nodes) == 1 else "")


def narrow_links(cards: Sequence[Summary]) -> Iterator[Finding]:
    for alike in grouped(cards, lambda card: (card.node, card.model)):
        widths = [(card, *card.pcie_lanes) for card in alike if card.pcie_lanes]
        for card, lanes, most in widths:
            wider = sum(other > lanes for _, other, _ in widths)
            alone = len(widths) == 1 and _FULL_WIDTH.search(card.model)
            if lanes < most and (alone or 2 * wider >= len(widths)):
                yield card.finding("pcie-narrow", f"{lanes} of {most} PCIe lanes under load")


def slow(cards: Sequence[Summary]) -> Iterator[Finding]:
    for peers in grouped(cards, lambda card: (card.model, card.limits)):
        details = dict(_slower_than_peers(peers))
        published = PUBLISHED_BF16.get((peers[0].model, peers[0].limits))
        for index, card in enumerate(peers):
            if published and BF16_RATE in card.timed:
                rate = math.exp(-card.slowness[card.timed.index(BF16_RATE)])
                if rate < SHARE_OF_PUBLISHED * published:
                    details[index] = f"{rate:.0f} TFLOP/s in BF16; this model sustains {published}"
        yield from (peers[index].finding("slow", detail) for index, detail in details.items())


def _arithmetic(run: Summary) -> Hashable:
    return run.model, run.software, run.settings


def _slower_than_peers(peers: list[Summary]) -> Iterator[tuple[int, str]]:
    counts = Counter(key for card in peers for key in card.timed)
    keys = [key for key, count in counts.items() if count >= FEWEST_PEERS]
    if not keys:
        return
    column = {key: index for index, key in enumerate(keys)}
    table = np.full((len(peers), len(keys) + 1), np.nan, np.float32)  # The last takes the rest.
    for row, card in zip(table, peers, strict=True):
        row[[column.get(key, -1) for key in card.timed]] = card.slowness
    timed = np.flatnonzero(~np.isnan(table[:, :-1]).all(axis=1))
    excess = table[timed, :-1]
    excess -= np.nanmedian(excess, axis=0)
    overall = np.nanmedian(excess, axis=1)
    # A few GPUs say little about the spread, so they get more room.
    few, far_out = 1 / len(timed), float(_far_out(overall))
    limit = max(
        math.log1p(OVERALL_FLOOR * (1 + 2 * few)),
        far_out,
        -OVER_THIRD_FASTEST * float(np.sort(overall)[2]),
        min(far_out * (1 + 8 * few), math.log1p(WIDEST_HEALTHY)),
    )
    over = {
        count: excess > np.maximum(_far_out(excess), max(limit, math.log1p(share)))
        for count, share in PARTLY_SLOW.items()
    }
    partly = np.any([found.sum(axis=1) >= count for count, found in over.items()], axis=0)
    for index in np.flatnonzero((overall > limit) | partly):
        if overall[index] > limit:
            by, where = overall[index], "of this model"
        else:
            worst = np.where(over[max(over)][index], excess[index], 0).argmax()
            by, where = excess[index, worst], f"on {keys[worst]}"
        yield timed[index], f"{math.expm1(by):.0%} slower than the median {where}"


def _far_out(values: NDArray[np.float32]) -> NDArray[np.float32]:
    deviations = np.abs(values - np.nanmedian(values, axis=0))
    return DEVIATIONS * 1.4826 * np.nanmedian(deviations, axis=0)
