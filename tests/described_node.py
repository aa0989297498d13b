"""A node of several GPUs for every process that imports this. NODE describes it, as JSON.

Each GPU is a word: ok, busy, lost, mig, exclusive, or a way in which its GEMMs go wrong.
"""

import json
import os
import sys
import time
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pynvml
import pytest

import fake_nvml

GPUS = json.loads(os.environ["NODE"])


def _handle(index):
    if GPUS[index] == "lost":
        raise fake_nvml.error(pynvml.NVML_ERROR_GPU_IS_LOST)
    return f"GPU-card{index}"


def _kind(handle):
    return GPUS[int(handle[8])]


fake_nvml.install(
    pytest.MonkeyPatch(),
    Count=len(GPUS),
    HandleByIndex=_handle,
    UUID=lambda handle: handle,
    PciInfo=lambda handle: SimpleNamespace(busId=f"0000:1{handle[8]}:00.0"),
    ComputeRunningProcesses=lambda handle: [1] * (_kind(handle) == "busy"),
    MigMode=lambda handle: [_kind(handle) == "mig"] * 2,
    ComputeMode=lambda handle: (
        pynvml.NVML_COMPUTEMODE_EXCLUSIVE_PROCESS * (_kind(handle) == "exclusive")
    ),
    HandleByUUID=lambda uuid: uuid,
    MaxMigDeviceCount=2,
    MigDeviceHandleByIndex=lambda handle, index: f"MIG-{handle[4:]}-{index}",
)


@pytest.hookimpl(tryfirst=True)
def pytest_cmdline_main():
    """The run takes the first GPU that it can see, as CUDA does."""
    import torch

    import machines
    from te_conformance.machine import inventory
    from te_conformance.plugin import session

    def describe(cpu_only):
        uuid, machine = inventory.visible()[0].uuid, machines.MACHINES["TE absent"]
        Path(os.environ["SEEN"], f"{os.getpid()} {os.getenv('PYTEST_XDIST_WORKER')} {uuid}").touch()
        torch._scaled_mm = faults.get(_kind(uuid), scaled_mm)
        return replace(machine, gpu=replace(machine.gpu, uuid=uuid[4:]))  # As torch gives it.

    scaled_mm = torch._scaled_mm
    faults = {
        "wrong": lambda *args, **options: scaled_mm(*args, **options) + 1,
        "hangs": lambda *args, **options: time.sleep(600),
        "raises": lambda *args, **options: sys.modules["no such module"],
    }
    machines.pretend("TE absent")
    session.describe_machine = describe
