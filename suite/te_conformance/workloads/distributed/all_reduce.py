"""One rank of `nodes.links`: all-reduces of whole numbers, over all GPUs and over neighbours."""

import json
import os
import sys
from importlib import import_module
from pathlib import Path

import torch
from torch import Tensor, distributed

DEVICE, BACKEND = "cuda", "nccl"
# NCCL has a protocol for small messages, one for medium and one for large.
ELEMENTS = (2**8, 2**16, 2**24)
ROUNDS = 20


def main() -> None:
    # They may set up what is tested, as they do for the checks.
    for plugin in filter(None, os.getenv("PYTEST_PLUGINS", "").split(",")):
        import_module(plugin)
    rank, world, folder = int(sys.argv[1]), int(sys.argv[2]), Path(sys.argv[3])
    if DEVICE == "cuda":
        torch.cuda.set_device(rank)
    distributed.init_process_group(BACKEND, f"file://{folder}/store", rank=rank, world_size=world)
    # A wrong sum reaches every rank. The pairs tell whose it is.
    pairs = [sorted([first, (first + 1) % world]) for first in range(world)] * (world > 2)
    wrong = []
    for members in [[*range(world)], *pairs]:
        group = distributed.new_group(members)
        if rank in members and not _sums_are_exact(rank, members, group):
            wrong.append(members)
    (folder / f"{rank}.json").write_text(json.dumps(wrong))
    distributed.barrier()
    distributed.destroy_process_group()


def _sums_are_exact(rank: int, members: list[int], group: distributed.ProcessGroup) -> bool:
    def term(member: int, turn: int, size: int) -> Tensor:
        """Small enough for FP32 to add them exactly in any order."""
        numbers = torch.arange(turn, turn + size, device=DEVICE) * (2 * member + 1_000_003)
        return (numbers % (2**24 // len(members))).float()

    wrong = torch.zeros((), dtype=torch.bool, device=DEVICE)
    for turn, size in enumerate(ELEMENTS * ROUNDS):
        total = term(rank, turn, size)
        distributed.all_reduce(total, group=group)
        wrong |= (total != sum(term(member, turn, size) for member in members)).any()
    return not wrong.item()
