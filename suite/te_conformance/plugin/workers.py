"""With pytest-xdist, each worker gets a GPU of its own."""

import os
from typing import Any

import pytest

from te_conformance.machine import inventory
from te_conformance.machine.telemetry import Card


@pytest.hookimpl(optionalhook=True, tryfirst=True)
def pytest_xdist_auto_num_workers(config: pytest.Config) -> int | None:
    return len(_free_gpus(config)) or None


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_setupnodes(config: pytest.Config, specs: list[object]) -> None:
    if _exclusive(config) and len(specs) > (free := len(_free_gpus(config))):
        raise pytest.UsageError(
            f"in exclusive-process mode each GPU takes one process and pytest holds the first, "
            f"which leaves {free} for {len(specs)} workers; lower -n, or use `te-conformance node`"
        )


@pytest.hookimpl(optionalhook=True)
def pytest_configure_node(node: Any) -> None:
    """A worker that replaces a crashed one takes over the GPU that it left."""
    slots = _free_gpus(node.config)
    if slots:
        loads = node.config.stash.setdefault(_LOADS, {slot.uuid: 0 for slot in slots})
        node.workerinput["gpu"] = min(loads, key=loads.get)
        loads[node.workerinput["gpu"]] += 1


@pytest.hookimpl(optionalhook=True)
def pytest_testnodedown(node: Any) -> None:
    if "gpu" in node.workerinput:
        node.config.stash[_LOADS][node.workerinput["gpu"]] -= 1


_LOADS = pytest.StashKey[dict[str, int]]()


def _free_gpus(config: pytest.Config) -> list[inventory.Slot]:
    return [] if config.option.cpu else inventory.visible()[_exclusive(config) :]


def _exclusive(config: pytest.Config) -> bool:
    """Whether the first GPU, which the controller opens, takes no second process."""
    slots = [] if config.option.cpu else inventory.visible()
    return any(Card(slot.uuid.partition("-")[2]).is_exclusive() for slot in slots[:1])


def claim_gpu(config: pytest.Config) -> None:
    """Must run before anything starts CUDA."""
    if gpu := getattr(config, "workerinput", {}).get("gpu"):
        os.environ["CUDA_VISIBLE_DEVICES"] = gpu
