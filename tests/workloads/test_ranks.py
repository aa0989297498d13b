"""A rank that dies or hangs fails its check and leaves no process behind."""

import os

import pytest

import rank_work
from te_conformance.workloads.distributed.ranks import RankFailure, Ranks


@pytest.mark.parametrize(
    ("work", "message"),
    [
        (rank_work.second_rank_dies, "rank 1 ended with status 9"),
        (rank_work.second_rank_raises, "(?s)rank 1 ended.*ZeroDivisionError"),
        (rank_work.second_rank_hangs, "rank 1 gave no answer in 3 s"),
    ],
)
def test_failure_ends_every_rank(work, message):
    ranks = Ranks("cpu")
    assert [result["total"] for result in ranks.run(rank_work.total, "torch")] == [3, 3]
    pids = [process.pid for process in ranks.processes.values()]
    with pytest.raises(RankFailure, match="ZeroDivisionError"):  # In step, so they stay.
        ranks.run(rank_work.all_raise, "torch")
    assert [process.pid for process in ranks.processes.values()] == pids
    with pytest.raises(RankFailure, match=message):
        ranks.run(work, "torch", timeout=3)
    for pid in pids:
        with pytest.raises(ProcessLookupError):
            os.kill(pid, 0)
