"""Lists the GPUs visible to this process through NVML, without initializing CUDA."""

import os
from dataclasses import dataclass
from typing import Any

import pynvml

from te_conformance.machine.nvml import ask, jobs


@dataclass(frozen=True)
class Slot:
    """A whole GPU or a MIG slice."""

    uuid: str
    """In the form that CUDA_VISIBLE_DEVICES accepts."""
    pci: str
    processes: int | None
    lost: bool = False
    """NVML counts the GPU but cannot query it, as when it has fallen off the bus."""

    def __str__(self) -> str:
        return f"{self.uuid} at {self.pci}"


def visible() -> list[Slot]:
    """Parses CUDA_VISIBLE_DEVICES as CUDA does, stopping at the first invalid entry.

    Indices are in PCI order, as for nvidia-smi and Slurm.
    """
    boards = [board for board in _boards() if board is not None]
    everything = [slot for board in boards for slot in board]
    if "CUDA_VISIBLE_DEVICES" not in os.environ:
        return everything
    chosen: list[Slot] = []
    for entry in map(str.strip, os.environ["CUDA_VISIBLE_DEVICES"].split(",")):
        if entry.isdecimal():
            named = boards[int(entry)] if int(entry) < len(boards) else []
        else:
            named = [slot for slot in everything if len(entry) > 4 and slot.uuid.startswith(entry)]
        if not named:
            break
        chosen += named
    return list(dict.fromkeys(chosen))


def installed() -> int:
    """How many GPUs and slices the node has, also those that this process may not use."""
    return sum(not board or sum(not slot.lost for slot in board) for board in _boards())


def _boards() -> list[list[Slot] | None]:
    ask(pynvml.nvmlInit)
    return [_board(index) for index in range(ask(pynvml.nvmlDeviceGetCount) or 0)]


def _board(index: int) -> list[Slot] | None:
    """None for a GPU that a container or a cgroup keeps from us. CUDA does not number those."""
    try:
        handle = pynvml.nvmlDeviceGetHandleByIndex(index)
        pynvml.nvmlDeviceGetUUID(handle)
    except pynvml.NVMLError as error:
        if error.value == pynvml.NVML_ERROR_NO_PERMISSION:
            return None
        return [Slot(f"GPU-number-{index}", "an unknown address", None, lost=True)]
    pci = getattr(ask(pynvml.nvmlDeviceGetPciInfo, handle), "busId", "an unknown address")
    mode = ask(pynvml.nvmlDeviceGetMigMode, handle)
    if not (mode and mode[0]):
        return [_slot(handle, pci)]
    count = ask(pynvml.nvmlDeviceGetMaxMigDeviceCount, handle) or 0
    slices = (ask(pynvml.nvmlDeviceGetMigDeviceHandleByIndex, handle, i) for i in range(count))
    return [_slot(part, pci) for part in slices if part is not None]


def _slot(handle: Any, pci: str) -> Slot:
    return Slot(ask(pynvml.nvmlDeviceGetUUID, handle), pci, jobs(handle))
