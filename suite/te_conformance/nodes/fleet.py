"""Finds failed, slow and outlier GPUs among many reports."""

import os
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from dataclasses import replace
from datetime import datetime, timedelta, timezone
from pathlib import Path
from typing import NamedTuple

from te_conformance.nodes import hosts, peers, summaries
from te_conformance.nodes.corruption import Register
from te_conformance.nodes.findings import CODES, CORRUPTION, Finding
from te_conformance.nodes.launch import KEPT, LOG, last_words
from te_conformance.nodes.summaries import Summary
from te_conformance.nodes.superseded import NODE_FILE, Jobs, Node
from te_conformance.store import files, results
from te_conformance.store.files import BadFile

Charges = Sequence[tuple[Summary, Finding]]
"""Findings about results, each with the run that it is about."""


class Reports(NamedTuple):
    runs: list[Summary]
    """Oldest first."""
    cards: list[Summary]
    """The newest run of each GPU that has not been replaced."""
    replaced: set[str]
    unread: list[Finding]
    """Of the folders without a readable report, unless their node has been tested since."""


def read(root: Path) -> Reports:
    folders, installed, unread = _walk(root)
    folders.sort(key=lambda folder: (folder.name != KEPT, folder))  # A copy before its original.
    with ProcessPoolExecutor(min(4, len(os.sched_getaffinity(0)))) as pool:
        found = list(pool.map(_read_one, folders, chunksize=128))
    runs = sorted((run for run in found if isinstance(run, Summary)), key=lambda run: run.started)
    jobs, newest = Jobs(runs, installed), {run.card: run for run in runs}
    unread += [
        finding
        for folder, finding in zip(folders, found, strict=True)
        if isinstance(finding, Finding) and not jobs.is_obsolete(folder, _written(folder))
    ]
    replaced = {card for card, run in newest.items() if jobs.has_left(run)}
    cards = [run for card, run in newest.items() if card not in replaced]
    return Reports(runs, cards, replaced, unread)


def _walk(root: Path) -> tuple[list[Path], dict[str, int], list[Finding]]:
    """The reports' folders, how many GPUs each node is known to have, and what cannot be read."""
    folders: list[Path] = []
    installed: dict[str, int] = {}
    unread: list[Finding] = []
    seen: set[Path] = set()

    def cannot_read(path: Path, why: object) -> None:
        if path == root:
            raise BadFile(root, why)
        of_a_gpu = path.name == "cpu" or path.name.startswith(("GPU-", "MIG-"))
        place = (path.parent.name, path.name) if of_a_gpu else (path.name,)
        unread.append(Finding("damaged", f"{path}: {why}", *place))

    for top, below, names in os.walk(
        root, onerror=lambda e: cannot_read(Path(e.filename), e.strerror), followlinks=True
    ):
        folder = Path(top)
        if (real := folder.resolve()) in seen:  # Such as `latest`, or a link to a folder above.
            below.clear()
            continue
        seen.add(real)
        if {results.FILE, LOG} & {*names}:
            folders.append(folder)
            continue
        for link in (folder / name for name in names if not os.path.exists(folder / name)):
            cannot_read(link, "it is a broken link, or cannot be read")
        if NODE_FILE in names:
            with suppress(BadFile):  # The other evidence remains.
                node, noted = hosts.short(folder.name), files.read(folder / NODE_FILE, Node).gpus
                installed[node] = max(noted, installed.get(node, 0))
    return folders, installed, unread


def _written(folder: Path) -> datetime:
    """When a folder was last written to. If that is unknown, it counts as new."""
    try:
        seconds = max(path.stat().st_mtime for path in folder.iterdir() if not path.is_dir())
    except (OSError, ValueError):
        return results.now()
    return datetime.fromtimestamp(seconds, timezone.utc)


def charges(runs: Sequence[Summary]) -> Charges:
    """Corruption findings from all runs. A later pass does not clear them."""
    defects = [(run, run.finding(*defect)) for run in runs for defect in run.defects]
    return [*defects, *peers.wrong_results(runs), *peers.other_bits(runs)]


def examine(
    cards: Sequence[Summary], charged: Charges, register: Register, replaced: Collection[str] = ()
) -> list[Finding]:
    by_card = {card.card: card for card in cards}
    current = [
        (run, finding)
        for run, finding in charged
        if by_card.get(run.card) is run
        and (finding.code not in CORRUPTION or register.counts(run.card, run.started))
    ]
    explained = {run.card for run, finding in current if not finding.code.startswith("bits")}
    findings = [finding for _, finding in current if finding.code not in CORRUPTION]
    for card, case in register.listed.items():
        node = by_card[card].node if card in by_card else "" if card in replaced else case.node
        detail = f"{case.detail} (on {case.node}, {case.seen:%Y-%m-%d})"
        findings.append(replace(case.finding, node=node, detail=detail))
    findings += (f for card in cards if card.card not in explained and (f := _unpassed(card)))
    findings += [*_other_software(cards), *_other_limits(cards)]
    return sorted({*findings, *peers.narrow_links(cards), *peers.slow(cards)})


def missing_or_stale(
    cards: Sequence[Summary], expected: Iterable[str], age: timedelta
) -> list[Finding]:
    seen, oldest = {hosts.short(card.node) for card in cards}, results.now() - age
    missing = [host for host in expected if hosts.short(host) not in seen]
    return [Finding("missing", "no report", host) for host in missing] + [
        card.finding("stale", f"its newest report is from {card.started:%Y-%m-%d}")
        for card in cards
        if card.started < oldest
    ]


def _read_one(folder: Path) -> Summary | Finding:
    place = (folder.parent.name, folder.name)
    if not os.path.lexists(folder / results.FILE):
        try:
            words = last_words(folder)
        except OSError as error:
            return Finding("damaged", f"{folder / LOG}: {error.strerror}", *place)
        code, _, detail = words.removeprefix("ERROR: ").partition(": ")  # As `node` writes it.
        return (
            Finding(code, detail, *place) if code in CODES else Finding("incomplete", words, *place)
        )
    try:
        return summaries.read(folder)
    except BadFile as error:
        return Finding("damaged", str(error), *place)


def _unpassed(card: Summary) -> Finding | None:
    if card.failed:
        return card.finding("failed", f"{len(card.failed)} check(s), first {card.failed[0]}")
    if card.status == "passed":
        return None
    detail = f"during {', '.join(card.running)}" if card.running else card.status
    return card.finding("failed" if card.status == "failed" else "incomplete", detail)


def _other_software(cards: Sequence[Summary]) -> Iterator[Finding]:
    nodes = dict.fromkeys((card.node, card.software) for card in cards)
    for usual, _ in Counter(software for _, software in nodes).most_common(1):
        for node, software in nodes:
            if software != usual:
                has = ", ".join(sorted({*software} - {*usual})) or "a package missing"
                most = ", ".join(sorted({*usual} - {*software}))
                others = f"most nodes have {most}" if most else "most nodes do not"
                yield Finding("software", f"has {has}; {others}", node)


def _other_limits(cards: Sequence[Summary]) -> Iterator[Finding]:
    for alike in peers.grouped((card for card in cards if card.limits), lambda card: card.model):
        [(usual, _)] = Counter(card.limits for card in alike).most_common(1)
        for card in alike:
            if card.limits != usual:
                yield card.finding("configured", f"runs at {card.limits}; most run at {usual}")
