"""Finds failed, slow and outlier GPUs among many reports."""

import math
import os
import re
import zlib
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from datetime import datetime, timedelta
from pathlib import Path
from statistics import median

from te_conformance.nodes.launch import LOG, last_words
from te_conformance.store import results
from te_conformance.store.files import MAX_BYTES, BadFile

FEWEST_PEERS = 3
# The slowest of 10,000 healthy GPUs is about four standard deviations out. The floors keep a very
# uniform fleet from flagging differences too small to drain a node for.
DEVIATIONS = 6.0
OVERALL_FLOOR, SINGLE_FLOOR = 0.05, 0.15


@dataclass(frozen=True, order=True)
class Finding:
    kind: str
    node: str
    gpu: str
    detail: str


@dataclass(frozen=True)
class GpuSummary:
    """The fields of a report that fleet analysis needs."""

    node: str
    gpu: str
    started: datetime
    model: str
    software: tuple[str, ...]
    settings: tuple[object, ...]
    problem: tuple[str, str] | None
    slowness: dict[str, float]
    """The logarithm of each time, or of each inverse rate."""
    fingerprints: dict[str, int]

    def finding(self, kind: str, detail: str) -> Finding:
        return Finding(kind, self.node, self.gpu, detail)


def read(root: Path) -> tuple[list[GpuSummary], list[Finding]]:
    """The newest report of each GPU, and the folders that hold no readable one."""
    folders = [Path(top) for top, _, names in os.walk(root) if {results.FILE, LOG} & {*names}]
    with ProcessPoolExecutor(min(8, len(os.sched_getaffinity(0)))) as pool:
        found = list(pool.map(_read_one, sorted(folders), chunksize=32))
    cards = sorted(
        (card for card in found if isinstance(card, GpuSummary)), key=lambda card: card.started
    )
    newest = {(card.node, card.gpu): card for card in cards}
    return list(newest.values()), [finding for finding in found if isinstance(finding, Finding)]


def examine(cards: Sequence[GpuSummary]) -> list[Finding]:
    findings = [card.finding(*card.problem) for card in cards if card.problem]
    findings += _other_software(cards)
    for peers in _grouped(cards, lambda card: card.model):
        findings += _slow(peers)
    for peers in _grouped(cards, lambda card: (card.model, card.software, card.settings)):
        findings += _other_bits(peers)
    return findings


def missing_or_stale(
    cards: Sequence[GpuSummary], hosts: Iterable[str], age: timedelta
) -> list[Finding]:
    seen, oldest = {_short(card.node) for card in cards}, results.now() - age
    return [
        Finding("missing", host, "", "no report") for host in hosts if _short(host) not in seen
    ] + [
        card.finding("stale", f"its newest report is from {card.started}")
        for card in cards
        if card.started < oldest
    ]


def read_hosts(path: Path) -> list[str]:
    """One name a line. Comments and anything after the name, such as `slots=8`, are ignored."""
    try:
        if path.stat().st_size > MAX_BYTES:
            raise BadFile(path, f"it is larger than the limit of {MAX_BYTES // 2**20} MiB")
        lines = path.read_text(encoding="utf-8-sig").splitlines()
    except (OSError, UnicodeError) as error:
        raise BadFile(path, error) from error
    hosts = [words[0] for line in lines if (words := line.partition("#")[0].split())]
    for host in hosts:
        if not re.fullmatch(r"[\w.-]+", host):
            raise BadFile(
                path, f"{host!r} is not one name; `scontrol show hostnames` expands lists"
            )
    if not hosts:
        raise BadFile(path, "it names no host")
    return list(dict.fromkeys(hosts))


def _short(host: str) -> str:
    return host.lower() if host.replace(".", "").isdecimal() else host.lower().partition(".")[0]


def _read_one(folder: Path) -> GpuSummary | Finding:
    if not (folder / results.FILE).exists():
        return Finding("incomplete", folder.parent.name, folder.name, last_words(folder))
    try:
        run = results.load(folder)
    except BadFile as error:
        return Finding("damaged", folder.parent.name, folder.name, str(error))
    setting, ending, problem = run.setting, run.ending, None
    if failed := [check.key for check in run.checks if check.outcome == "failed"]:
        problem = ("failed", f"{len(failed)} check(s), first {failed[0]}")
    elif ending.status != "passed":
        detail = f"during {', '.join(ending.running)}" if ending.running else ending.status
        problem = ("failed" if ending.status == "failed" else "incomplete", detail)
    slowness = {t.key: math.log(t.entry.median_ms) for t in run.timings if not t.host_bound}
    for check in run.checks:
        rates = check.evidence.rates.items()
        slowness |= {f"{check.target} {name}": -math.log(rate) for name, rate in rates if rate > 0}
    return GpuSummary(
        node=setting.host,
        gpu=setting.uuid or "cpu",
        started=setting.started,
        model=setting.model,
        software=tuple(f"{name} {version}" for name, version in sorted(setting.stack.items())),
        settings=(setting.suite, setting.seed, setting.simulated, *sorted(setting.flags.items())),
        problem=problem,
        slowness=slowness,
        fingerprints={
            check.key: zlib.crc32(" ".join(check.evidence.fingerprints).encode())
            for check in run.checks
            if check.evidence.fingerprints and check.outcome == "passed"
        },
    )


def _grouped(
    cards: Sequence[GpuSummary], key: Callable[[GpuSummary], Hashable]
) -> Iterable[list[GpuSummary]]:
    groups = defaultdict(list)
    for card in cards:
        groups[key(card)].append(card)
    return groups.values()


def _other_software(cards: Sequence[GpuSummary]) -> Iterator[Finding]:
    nodes = dict.fromkeys((card.node, card.software) for card in cards)
    for usual, _ in Counter(software for _, software in nodes).most_common(1):
        for node, software in nodes:
            if software != usual:
                has = ", ".join(sorted({*software} - {*usual})) or "a package missing"
                most = ", ".join(sorted({*usual} - {*software}))
                others = f"most nodes have {most}" if most else "most nodes do not"
                yield Finding("software", node, "", f"has {has}; {others}")


def _other_bits(peers: list[GpuSummary]) -> Iterator[Finding]:
    votes: dict[str, Counter[int]] = defaultdict(Counter)
    for card in peers:
        for key, fingerprint in card.fingerprints.items():
            votes[key][fingerprint] += 1
    for card in peers:
        odd = [
            key
            for key, own in card.fingerprints.items()
            if 2 * votes[key][own] <= votes[key].total()
        ]
        if odd:
            yield card.finding(
                "bits", f"{len(odd)} result(s) differ from identical GPUs, first {odd[0]}"
            )


def _slow(peers: list[GpuSummary]) -> Iterator[Finding]:
    columns = defaultdict(list)
    for card in peers:
        for key, value in card.slowness.items():
            columns[key].append(value)
    usual = {
        key: _centre_and_limit(values, SINGLE_FLOOR)
        for key, values in columns.items()
        if len(values) >= FEWEST_PEERS
    }

    def excess(card: GpuSummary) -> dict[str, float]:
        return {key: value - usual[key][0] for key, value in card.slowness.items() if key in usual}

    overall = [(card, median(over.values())) for card in peers if (over := excess(card))]
    if not overall:
        return
    _, limit = _centre_and_limit([value for _, value in overall], OVERALL_FLOOR)
    for card, value in overall:
        key, worst = max(excess(card).items(), key=lambda pair: pair[1] - usual[pair[0]][1])
        if value > limit:
            yield card.finding(
                "slow", f"{math.expm1(value):.0%} slower than the median of this model"
            )
        elif worst > usual[key][1]:
            yield card.finding("slow", f"{math.expm1(worst):.0%} slower than the median on {key}")


def _centre_and_limit(values: list[float], floor: float) -> tuple[float, float]:
    centre = median(values)
    deviation = 1.4826 * median(abs(value - centre) for value in values)
    return centre, max(math.log1p(floor), DEVIATIONS * deviation)
