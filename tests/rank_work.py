"""Work for `test_ranks`, in a module that a rank can import quickly."""

import os
import time

import torch


def total(target, rank):
    value = torch.tensor(rank + 1.0)
    torch.distributed.all_reduce(value)
    return {"total": value}


def second_rank_dies(target, rank):
    return os._exit(9) if rank else time.sleep(600)


def second_rank_raises(target, rank):
    return 1 / 0 if rank else time.sleep(600)


def second_rank_hangs(target, rank):
    return time.sleep(600) if rank else {}


def all_raise(target, rank):
    return 1 / 0
