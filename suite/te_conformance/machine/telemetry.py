"""Watches the GPU through NVML while something runs on it."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import pynvml

from te_conformance.machine.nvml import ask

INTERVAL_SECONDS = 0.05

# Bits of NVML's clock-event reasons. A healthy card sits at its software power cap in large GEMMs.
THROTTLING = {
    0x08: "hardware slowdown",
    0x20: "software thermal slowdown",
    0x40: "hardware thermal slowdown",
    0x80: "power brake",
}
CLOCK_EVENTS = THROTTLING | {0x02: "application clocks", 0x04: "software power cap"}


@dataclass(frozen=True)
class Reading:
    """One NVML sample. None means unavailable."""

    sm_clock_mhz: int | None = None
    temperature_c: int | None = None
    power_w: float | None = None
    power_limit_w: float | None = None
    clock_events: int | None = None
    processes: int | None = None


@dataclass
class Telemetry:
    readings: list[Reading] = field(default_factory=list)

    def known(self, name: str) -> list[Any]:
        return [value for r in self.readings if (value := getattr(r, name)) is not None]

    @property
    def power_limit_w(self) -> float | None:
        return min(self.known("power_limit_w"), default=None)

    def events(self, among: dict[int, str] = CLOCK_EVENTS) -> list[str]:
        seen = self.known("clock_events")
        return [name for bit, name in among.items() if any(bits & bit for bits in seen)]

    def disturbance(self, own_processes: int = 1) -> str | None:
        """Throttling or GPU sharing. Only counts processes: NVML gives host PIDs in a container."""
        if throttling := self.events(THROTTLING):
            return f"the GPU was throttled ({', '.join(throttling)})"
        others = max(self.known("processes"), default=0) - own_processes
        return f"the GPU was shared with {others} other process(es)" if others > 0 else None

    def summary(self) -> dict[str, object]:
        return {
            "lowest_sm_clock_mhz": min(self.known("sm_clock_mhz"), default="unknown"),
            "highest_temperature_c": max(self.known("temperature_c"), default="unknown"),
            "highest_power_w": max(self.known("power_w"), default="unknown"),
            "power_limit_w": self.power_limit_w or "unknown",
            "clock_events": self.events() if self.known("clock_events") else "unknown",
            "processes": max(self.known("processes"), default="unknown"),
        }


class Card:
    """NVML queries for one GPU. Uses the UUID, as NVML's indices ignore CUDA_VISIBLE_DEVICES."""

    def __init__(self, uuid: str) -> None:
        ask(pynvml.nvmlInit)
        whole = ask(pynvml.nvmlDeviceGetHandleByUUID, f"GPU-{uuid}")
        mig = None if whole else ask(pynvml.nvmlDeviceGetHandleByUUID, f"MIG-{uuid}")
        self.board = ask(pynvml.nvmlDeviceGetDeviceHandleFromMigDeviceHandle, mig) if mig else whole
        # With MIG, the parent GPU's process list includes other slices.
        mode = ask(pynvml.nvmlDeviceGetMigMode, whole) if whole else None
        self.ours = None if mode and mode[0] else whole or mig

    def query(self, name: str, *args: object) -> Any:
        return (
            ask(getattr(pynvml, f"nvmlDeviceGet{name}"), self.board, *args) if self.board else None
        )

    def max_sm_clock_mhz(self) -> int | None:
        return self.query("MaxClockInfo", pynvml.NVML_CLOCK_SM)

    def is_exclusive(self) -> bool:
        return self.query("ComputeMode") == pynvml.NVML_COMPUTEMODE_EXCLUSIVE_PROCESS

    def uncorrected_errors(self) -> int | None:
        """ECC errors since the driver was loaded."""
        kind = pynvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED
        return self.query("TotalEccErrors", kind, pynvml.NVML_VOLATILE_ECC)

    def read(self) -> Reading:
        power, limit = self.query("PowerUsage"), self.query("EnforcedPowerLimit")
        events = self.query("CurrentClocksEventReasons")
        if events is None:  # Its name in drivers before 535.
            events = self.query("CurrentClocksThrottleReasons")
        processes = self.ours and ask(pynvml.nvmlDeviceGetComputeRunningProcesses, self.ours)
        return Reading(
            sm_clock_mhz=self.query("ClockInfo", pynvml.NVML_CLOCK_SM),
            temperature_c=self.query("Temperature", pynvml.NVML_TEMPERATURE_GPU),
            power_w=None if power is None else power / 1000,
            power_limit_w=None if limit is None else limit / 1000,
            clock_events=events,
            processes=len(processes) if processes else None,  # Empty means PIDs are hidden.
        )


@contextmanager
def watching(card: Card | None, interval: float = INTERVAL_SECONDS) -> Iterator[Telemetry]:
    telemetry, stop = Telemetry(), threading.Event()
    if card is None:
        yield telemetry
        return

    def sample() -> None:
        while not stop.wait(interval):
            telemetry.readings.append(card.read())

    thread = threading.Thread(target=sample, daemon=True)
    thread.start()
    try:
        yield telemetry
    finally:
        stop.set()
        thread.join()
    telemetry.readings.append(card.read())
