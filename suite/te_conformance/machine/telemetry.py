"""Watches the GPU through NVML while something runs on it."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import groupby
from statistics import median
from typing import Any

import pynvml

from te_conformance.machine.nvml import ask, jobs

INTERVAL_SECONDS = 0.05

# Bits of NVML's clock-event reasons. A healthy card sits at its software power cap in large GEMMs.
EMERGENCIES = {0x40: "hardware thermal slowdown", 0x80: "power brake"}
SOFTWARE_THERMAL = 0x20
THROTTLING = {
    0x08: "hardware slowdown",
    SOFTWARE_THERMAL: "software thermal slowdown",
} | EMERGENCIES
LOCKED_CLOCKS = 0x02
CLOCK_EVENTS = THROTTLING | {LOCKED_CLOCKS: "application clocks", 0x04: "software power cap"}

# Healthy cards show 0x08 while they change clocks, and 0x20 when cold and idle. So a bit counts
# only if it stays on, and those two only if the clock falls too.
LASTING_SAMPLES, LASTING_INTERVAL_SECONDS = 5, 0.1
THROTTLED_CLOCK_SHARE = 0.9
# The driver slows a card for heat from 83 to 88 C on, by model. Well below that the bit is stuck,
# and a low clock is the power cap's doing.
HOT_C = 80


@dataclass(frozen=True)
class Reading:
    """One NVML sample. None means unavailable."""

    sm_clock_mhz: int | None = None
    temperature_c: int | None = None
    power_w: float | None = None
    power_limit_w: float | None = None
    clock_events: int | None = None
    processes: int | None = None
    pcie_lanes: int | None = None

    def shows(self, bit: int) -> bool:
        cool = self.temperature_c is not None and self.temperature_c < HOT_C
        return bool((self.clock_events or 0) & bit) and not (bit == SOFTWARE_THERMAL and cool)


@dataclass
class Telemetry:
    readings: list[Reading] = field(default_factory=list)

    def known(self, name: str) -> list[Any]:
        return [value for r in self.readings if (value := getattr(r, name)) is not None]

    @property
    def power_limit_w(self) -> float | None:
        return min(self.known("power_limit_w"), default=None)

    def events(self, among: dict[int, str] = CLOCK_EVENTS) -> list[str]:
        return [name for bit, name in among.items() if any(r.shows(bit) for r in self.readings)]

    def lasting(self, among: dict[int, str], max_clock_mhz: int | None = None) -> list[str]:
        """The events that went on, and that cost speed as far as the clock is known."""

        def lasts(bit: int) -> bool:
            runs = (list(run) for on, run in groupby(self.readings, lambda r: r.shows(bit)) if on)
            during = [reading for run in runs if len(run) >= LASTING_SAMPLES for reading in run]
            slowed = _clock(during)
            usual = _clock([r for r in self.readings if not r.shows(bit)]) or max_clock_mhz
            if bit in EMERGENCIES or not (slowed and usual):
                return bool(during)
            return slowed < THROTTLED_CLOCK_SHARE * usual

        return [name for bit, name in among.items() if lasts(bit)]

    @property
    def clocks_locked(self) -> bool:
        seen = self.known("clock_events")
        return 2 * sum(bool(bits & LOCKED_CLOCKS) for bits in seen) > len(seen)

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


def _clock(readings: list[Reading]) -> float | None:
    return median(Telemetry(readings).known("sm_clock_mhz") or [0]) or None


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

    def memory_in_use(self) -> float | None:
        """The share of memory in use. It also shows processes whose PIDs a container hides."""
        memory = self.ours and ask(pynvml.nvmlDeviceGetMemoryInfo, self.ours)
        return memory.used / memory.total if memory else None

    def read(self) -> Reading:
        power, limit = self.query("PowerUsage"), self.query("EnforcedPowerLimit")
        events = self.query("CurrentClocksEventReasons")
        if events is None:  # Its name in drivers before 535.
            events = self.query("CurrentClocksThrottleReasons")
        return Reading(
            sm_clock_mhz=self.query("ClockInfo", pynvml.NVML_CLOCK_SM),
            temperature_c=self.query("Temperature", pynvml.NVML_TEMPERATURE_GPU),
            power_w=None if power is None else power / 1000,
            power_limit_w=None if limit is None else limit / 1000,
            clock_events=events,
            processes=(self.ours and jobs(self.ours)) or None,  # Zero means PIDs are hidden.
            pcie_lanes=self.query("CurrPcieLinkWidth"),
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
