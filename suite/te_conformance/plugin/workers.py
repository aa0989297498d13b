"""With pytest-xdist, each worker gets a GPU of its own."""

import os
from typing import Any

import pytest

from te_conformance.machine import inventory


@pytest.hookimpl(optionalhook=True, tryfirst=True)
def pytest_xdist_auto_num_workers(config: pytest.Config) -> int | None:
    return None if config.option.cpu else len(inventory.visible()) or None


@pytest.hookimpl(optionalhook=True)
def pytest_configure_node(node: Any) -> None:
    """A worker that replaces a crashed one takes over the GPU that it left."""
    slots = [] if node.config.option.cpu else inventory.visible()
    if slots:
        loads = node.config.stash.setdefault(_LOADS, {slot.uuid: 0 for slot in slots})
        node.workerinput["gpu"] = min(loads, key=loads.get)
        loads[node.workerinput["gpu"]] += 1


@pytest.hookimpl(optionalhook=True)
def pytest_testnodedown(node: Any) -> None:
    if "gpu" in node.workerinput:
        node.config.stash[_LOADS][node.workerinput["gpu"]] -= 1


_LOADS = pytest.StashKey[dict[str, int]]()


def claim_gpu(config: pytest.Config) -> None:
    """Must run before anything starts CUDA."""
    if gpu := getattr(config, "workerinput", {}).get("gpu"):
        os.environ["CUDA_VISIBLE_DEVICES"] = gpu
