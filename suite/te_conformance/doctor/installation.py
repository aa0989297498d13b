"""Installation checks that need no import of torch or TE."""

import mmap
import os
import platform
import re
from collections.abc import Iterator
from importlib import metadata
from importlib.machinery import PathFinder
from pathlib import Path

from te_conformance.doctor.findings import Finding
from te_conformance.machine import defects, inventory, nvml
from te_conformance.machine.install_failures import likely_cause
from te_conformance.machine.telemetry import Card
from te_conformance.nodes.findings import CODES


def examine() -> Iterator[Finding]:
    yield Finding("Python", "ok", platform.python_version())
    yield from _driver()
    yield from _te_packages()
    yield from _variables()


def _driver() -> Iterator[Finding]:
    if broken := nvml.broken_driver():
        yield Finding("NVML", "broken", broken, "reload the driver's kernel module, or reboot")
    elif version := nvml.driver_version():
        yield Finding(
            "driver", "ok", f"{version}, for CUDA up to {nvml.driver_cuda() or 'unknown'}"
        )
    else:
        advice = "install NVIDIA's driver, or start the container with GPU access"
        yield Finding("driver", "note", "NVML finds no NVIDIA driver", advice)
    slots = inventory.visible()
    cards = [Card(slot.uuid.partition("-")[2]) for slot in slots]
    for slot, card, known in zip(slots, cards, defects.of(cards), strict=True):
        now, default = card.read(), card.query("PowerManagementDefaultLimit")
        facts = {"C": now.temperature_c, "W limit": now.power_limit_w}
        detail = ", ".join(f"{'unknown' if v is None else v} {unit}" for unit, v in facts.items())
        if slot.lost:
            yield Finding(str(slot), "broken", "it does not answer", "look for an Xid in dmesg")
        elif known:
            code, defect = next(iter(known.items()))
            advice = f"{CODES[code].next_step} the GPU"
            if code == "throttled":
                advice = "check cooling and power"
            yield Finding(str(slot), "broken", f"{detail}: {defect}", advice)
        elif default and now.power_limit_w and now.power_limit_w < default / 1000:
            advice = "timings will not compare with a baseline from the default limit"
            yield Finding(
                str(slot), "note", f"{detail}, under the default {default / 1000:g} W", advice
            )
        else:
            yield Finding(str(slot), "ok", detail)


def core_cuda() -> str | None:
    """The major version of CUDA in the name of TE's core package, if there is exactly one."""
    majors = [name.rpartition("-cu")[2] for name in _te_versions() if "-cu" in name]
    return majors[0] if len(majors) == 1 else None


def _te_versions() -> dict[str, str]:
    names = ["", "-cu12", "-cu13", "-torch"]
    return {
        f"transformer-engine{name}": package.version
        for name in names
        for package in list(metadata.distributions(name=f"transformer-engine{name}"))[:1]
    }


def _te_packages() -> Iterator[Finding]:
    found = _te_versions()
    detail = ", ".join(f"{name} {version}" for name, version in found.items())
    if len({version.partition("+")[0] for version in found.values()}) > 1:
        yield Finding("TE's packages", "broken", detail, likely_cause("version mismatch"))
    elif {"transformer-engine-cu12", "transformer-engine-cu13"} <= found.keys():
        yield Finding("TE's packages", "broken", detail, "keep only the core for torch's CUDA")
    elif found:  # A build from source, as in NGC's images, is one package.
        yield Finding("TE's packages", "ok", detail)


def _variables() -> Iterator[Finding]:
    """Finds unused NVTE_* variables by searching TE's sources and libraries for their names."""
    package = PathFinder.find_spec("transformer_engine")
    unread = {name for name in os.environ if name.startswith("NVTE_")}
    if not (unread and package and package.origin):
        return
    folder = Path(package.origin).parent
    libraries = [*folder.rglob("*.so"), *folder.parent.glob("*transformer_engine*.so")]
    for file in [*folder.rglob("*.py"), *libraries]:
        if unread and file.stat().st_size:
            with file.open("rb") as f, mmap.mmap(f.fileno(), 0, access=mmap.ACCESS_READ) as content:
                unread = {
                    n for n in unread if not re.search(re.escape(n).encode() + rb"\b", content)
                }
    for name in sorted(unread):
        yield Finding(name, "note", "it is set, and this TE never reads it", "unset it")
