"""Which device holds each storage, and how many bytes the GPU holds."""

import torch

HOST = -1


class Allocation:
    """Lives as long as the storage that it is attached to, so views and `.data` share it."""

    allocated = peak = 0

    def __init__(self, device, size):
        self.device, self.size = device, size * (device != HOST)
        Allocation.allocated += self.size
        Allocation.peak = max(Allocation.peak, Allocation.allocated)

    def __del__(self):
        type(self).allocated -= self.size


def locate(storage, default):
    """A GPU's number, or HOST. A storage that is new is put on `default`."""
    if not hasattr(storage, "allocation"):
        storage.allocation = Allocation(default, storage.nbytes())
    return storage.allocation.device


def move(storage, device):
    storage.allocation = Allocation(device, storage.nbytes())


def reset_peak(device=None):
    Allocation.peak = Allocation.allocated


def statistics(device=None):
    """Nothing is rounded."""
    levels = {"current": Allocation.allocated, "peak": Allocation.peak}
    kinds = ("allocated_bytes", "requested_bytes")
    return {f"{kind}.all.{name}": level for kind in kinds for name, level in levels.items()}


def resized(resize):
    """FSDP2 frees a parameter by emptying its storage."""

    def counted(storage, size):
        resize(storage, size)
        if hasattr(storage, "allocation"):
            move(storage, storage.allocation.device)
        return storage

    return counted


def saved_location(storage):
    device = locate(storage, HOST)
    return None if device == HOST else f"cuda:{device}"


def restored(storage, location):
    """`torch.load` puts a storage back on the GPU that it was saved from."""
    if not location.startswith("cuda"):
        return None
    index = torch.device(location).index
    device = torch.cuda.current_device() if index is None else index
    move(storage, device)
    return storage


def cloned(clone):
    """`deepcopy` clones storages where no mode sees it."""

    def on_same_device(storage):
        copy = clone(storage)
        if hasattr(storage, "allocation"):
            move(copy, storage.allocation.device)
        return copy

    return on_same_device
