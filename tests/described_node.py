"""A node of H100s for every process that imports this. NODE describes it, as JSON.

Each GPU is a word: ok, a state that `answers` knows, a way in which every GEMM goes wrong, slow,
crawling, or a fault of `faults.in_cards`. The arithmetic is the CPU's, and the speed is made up.
"""

import itertools
import json
import os
import sys
import time
from dataclasses import replace
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import pynvml
import pytest

import fake_nvml

TFLOPS = {"slow": 550, "crawling": 300, "capped": 500}
USUAL_TFLOPS = 680
LOADING_SECONDS = 22  # More than a check's share of `--within=60s`.


def answers(gpus):
    """For `fake_nvml.install`. A handle is a UUID."""

    def kind(handle):
        return gpus[int(handle[8])]

    def by_kind(usual, **unusual):
        return lambda handle, *_: unusual.get(kind(handle), usual)

    def by_index(index):
        errors = {"lost": pynvml.NVML_ERROR_GPU_IS_LOST, "denied": pynvml.NVML_ERROR_NO_PERMISSION}
        if gpus[index] in errors:
            raise fake_nvml.error(errors[gpus[index]])
        return f"GPU-card{index}"

    def link(handle, number):
        if number >= 18:
            raise fake_nvml.error(pynvml.NVML_ERROR_INVALID_ARGUMENT)
        return int(kind(handle) != "link_down" or number != 7)

    def process(mib):
        return [SimpleNamespace(pid=1, usedGpuMemory=mib * 2**20)]

    def field(value):
        return [SimpleNamespace(nvmlReturn=0, value=SimpleNamespace(uiVal=value))]

    def events(handle, samples=itertools.count()):  # noqa: B008
        flicker = 0x08 * (next(samples) % 7 == 0)
        return by_kind(0, braked=0x88, flickering=flicker, hot=0x20, stuck_bit=0x24)(handle)

    drawing = {"desktop": process(200), "rendering": process(9000)}
    return {
        "Count": len(gpus),
        "HandleByIndex": by_index,
        "HandleByUUID": lambda uuid: uuid,
        "UUID": lambda handle: handle,
        "PciInfo": lambda handle: SimpleNamespace(busId=f"0000:1{handle[8]}:00.0"),
        "ComputeRunningProcesses": by_kind([], busy=process(9000), **drawing),
        "GraphicsRunningProcesses": by_kind([], **drawing),
        "MigMode": by_kind([0, 0], mig=[1, 1]),
        "ComputeMode": by_kind(0, exclusive=pynvml.NVML_COMPUTEMODE_EXCLUSIVE_PROCESS),
        "MaxMigDeviceCount": 2,
        "MigDeviceHandleByIndex": lambda handle, index: f"MIG-{handle[4:]}-{index}",
        "RemappedRows": by_kind((2, 1, 0, 0), remap_failed=(0, 8, 0, 1), remap_due=(0, 1, 1, 0)),
        "TotalEccErrors": by_kind(0, ecc=12),
        "FieldValues": by_kind(field(0), wants_reset=field(1)),
        "NvLinkState": link,
        "CurrentClocksEventReasons": events,
        "ClockInfo": by_kind(1980, hot=1200, flickering=1200, stuck_bit=1400),
        "Temperature": by_kind(62, hot=88),
        "MaxClockInfo": 1980,
        "EnforcedPowerLimit": by_kind(700_000, capped=400_000),
        "CurrPcieLinkWidth": by_kind(16, narrow=8),
        "MaxPcieLinkWidth": 16,
    }


def _plant(kind):
    import torch

    from faults import in_cards
    from faults.fault import CATALOGUE

    scaled_mm, load_slowly = torch._scaled_mm, cache(lambda: time.sleep(LOADING_SECONDS))
    torch._scaled_mm = {
        "wrong": lambda *args, **options: scaled_mm(*args, **options) + 1,
        "hangs": lambda *args, **options: time.sleep(600),
        "cold": lambda *args, **options: (load_slowly(), scaled_mm(*args, **options))[1],
        "raises": lambda *args, **options: sys.modules["no such module"],
    }.get(kind, scaled_mm)
    plants = {name: fault.plant for name, fault in CATALOGUE.items()} | in_cards.ON_A_NODE
    plants.get(kind, lambda: None)()


def _soak_at(tflops):
    """Small GEMMs that take a made-up time, and leave the CPU to others."""
    from te_conformance.targets.scaled_mm import block_gemm
    from te_conformance.workloads.hardware import known_products, soak

    side, depth = known_products.SHAPES["cpu"] = (128, 256)
    multiply, now = known_products.KnownProduct.__call__, SimpleNamespace(seconds=0.0)

    def timed(product):
        now.seconds += 2 * side * side * depth / tflops / 1e12
        time.sleep(0.02)
        return multiply(product)

    known_products.KnownProduct.__call__, soak.clock = timed, lambda device: now.seconds
    block_gemm.has_kernel = lambda recipe, device: recipe == "block_scaling"
    block_gemm.native = block_gemm._emulated


@pytest.hookimpl(tryfirst=True)
def pytest_cmdline_main():
    """The run takes the first GPU that it can see, as CUDA does."""
    import machines
    from te_conformance.machine import inventory
    from te_conformance.plugin import session
    from te_conformance.report import pages
    from te_conformance.workloads.hardware import replica

    def describe(cpu_only):
        uuid, machine = inventory.visible()[0].uuid, machines.MACHINES["TE absent"]
        Path(os.environ["SEEN"], f"{os.getpid()} {os.getenv('PYTEST_XDIST_WORKER')} {uuid}").touch()
        _soak_at(TFLOPS.get(GPUS[int(uuid[8])], USUAL_TFLOPS))
        _plant(GPUS[int(uuid[8])])
        # The UUID as torch gives it, and too little memory for the huge cast.
        return replace(machine, gpu=replace(machine.gpu, uuid=uuid[4:], memory=2**30))

    train = replica.train
    replica.train = lambda target, precision, width, steps, seed: train(
        target, precision, 64, 2, seed
    )
    pages.write = lambda *args: None
    machines.pretend("TE absent")
    session.describe_machine = describe


if "NODE" in os.environ:
    GPUS = json.loads(os.environ["NODE"])
    fake_nvml.install(pytest.MonkeyPatch(), **answers(GPUS))
    if rank := sys.modules.get("te_conformance.workloads.distributed.all_reduce"):
        rank.DEVICE, rank.BACKEND, rank.ELEMENTS, rank.ROUNDS = "cpu", "gloo", (256,), 2
        _plant(GPUS[int(os.environ["CUDA_VISIBLE_DEVICES"].split(",")[int(sys.argv[1])][8])])
