"""Which of a node's reports a later job has made obsolete, by testing all that the node has now."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from datetime import datetime, timedelta
from pathlib import Path
from typing import Literal

from pydantic import NonNegativeInt

from te_conformance.nodes import hosts
from te_conformance.nodes.summaries import Summary
from te_conformance.store.files import Strict

NODE_FILE = "node.json"
# `node` starts the runs of all GPUs at once, and loading torch can take some of them minutes.
ONE_JOB = timedelta(minutes=10)


class Node(Strict):
    """What `node` notes beside the reports, since a job may get only some of the GPUs."""

    format: Literal["te-conformance node"] = "te-conformance node"
    version: Literal[1] = 1
    gpus: NonNegativeInt


class Jobs:
    def __init__(self, runs: Sequence[Summary], installed: Mapping[str, int]) -> None:
        self.runs: defaultdict[str, list[Summary]] = defaultdict(list)
        for run in runs:
            self.runs[hosts.short(run.node)].append(run)
        own = {node: _most_at_once(runs) for node, runs in self.runs.items()}
        usual: defaultdict[str, Counter[int]] = defaultdict(Counter)
        for node, count in own.items():
            usual[self.runs[node][-1].model][count] += 1
        # A card that has vanished was not replaced, so the largest count holds.
        self.gpus = {
            node: max(count, installed.get(node, 0), _commonest(usual[self.runs[node][-1].model]))
            for node, count in own.items()
        }

    def retested(self, node: str, job: str, when: datetime, only_full: bool = False) -> bool:
        """Whether jobs of `node` have since reported on as many GPUs as the node has."""
        later = {
            run.card
            for run in self.runs.get(hosts.short(node), [])
            if run.started > when + (ONE_JOB if run.job == job else timedelta())
            if Path(run.job).name == run.node  # A run by itself takes any one GPU.
            if run.level == "full" or not only_full
        }
        return bool(later) and len(later) >= self.gpus[hosts.short(node)]

    def has_left(self, card: Summary) -> bool:
        """`card` is the newest report of its GPU, so the later ones are all of others."""
        return self.retested(card.node, card.job, card.started)

    def is_obsolete(self, folder: Path, written: datetime) -> bool:
        """Whether later jobs replace a folder that has no report. Only `full` tests the links."""
        return self.retested(
            folder.parent.name, str(folder.parent), written, folder.name == "links"
        )


def _most_at_once(runs: Sequence[Summary]) -> int:
    jobs: defaultdict[str, list[Summary]] = defaultdict(list)
    for run in runs:
        jobs[run.job].append(run)
    return max(
        len({run.card for run in same if abs(run.started - first.started) <= ONE_JOB})
        for same in jobs.values()
        for first in same
    )


def _commonest(counts: Counter[int]) -> int:
    return counts.most_common(1)[0][0]
