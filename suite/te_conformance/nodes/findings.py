"""What `health` and `fleet` can find. The codes are public: add to them, and never rename one."""

import re
from dataclasses import dataclass
from enum import IntEnum
from typing import Literal, NamedTuple


class Health(IntEnum):
    HEALTHY = 0
    HARDWARE_FAULT = 1
    SOFTWARE_FAULT = 2
    COULD_NOT_TEST = 3

    @property
    def words(self) -> str:
        return self.name.lower().replace("_", " ")


class Meaning(NamedTuple):
    health: Health
    next_step: Literal["retry", "reset", "replace", "fix the software"]


_REPLACE = Meaning(Health.HARDWARE_FAULT, "replace")
_RESET = Meaning(Health.HARDWARE_FAULT, "reset")
_SUSPECT = Meaning(Health.HARDWARE_FAULT, "retry")
_SOFTWARE = Meaning(Health.SOFTWARE_FAULT, "fix the software")
_UNTESTED = Meaning(Health.COULD_NOT_TEST, "retry")

# The gravest first. docs/clusters.md explains each.
CODES = {
    "wrong-persistent": _REPLACE,
    "wrong-memory": _REPLACE,
    "row-remap-failed": _REPLACE,
    "throttled": _REPLACE,
    "pcie-narrow": _REPLACE,
    "wrong-all-reduce": _RESET,
    "wrong-transient": _SUSPECT,
    "wrong-result": _SUSPECT,
    "bits": _SUSPECT,
    "row-remap-pending": _RESET,
    "ecc-errors": _RESET,
    "reset-required": _RESET,
    "nvlink-down": _RESET,
    "gpu-lost": _RESET,
    "gpu-missing": _RESET,
    "hung": _RESET,
    "cuda-error": _RESET,
    "slow": _RESET,
    "bits-tied": _SUSPECT,
    "failed": _SUSPECT,
    "wrong-everywhere": _SOFTWARE,
    "bits-shared": _SOFTWARE,
    "driver": _SOFTWARE,
    "error": _SOFTWARE,
    "software": _SOFTWARE,
    "configured": _SOFTWARE,
    "busy": _UNTESTED,
    "no-gpu": _UNTESTED,
    "out-of-time": _UNTESTED,
    "incomplete": _UNTESTED,
    "damaged": _UNTESTED,
    "missing": _UNTESTED,
    "stale": _UNTESTED,
}
CORRUPTION = {"wrong-persistent", "wrong-memory", "wrong-transient", "wrong-result", "bits"}

# Subjects of the hardware checks' measures. A defect that NVML reports has its code as subject.
THROTTLING, NEW_ECC_ERRORS = "causes of throttling", "new uncorrectable ECC errors"
WRONG_WORDS, WRONG_RERUNS = "wrong words of memory", "wrong reruns"
CODE_OF_SUBJECT = {code: code for code in CODES} | {
    THROTTLING: "throttled",
    NEW_ECC_ERRORS: "ecc-errors",
    WRONG_WORDS: "wrong-memory",
}


@dataclass(frozen=True)
class Finding:
    code: str
    detail: str
    node: str = ""
    gpu: str = ""

    @property
    def health(self) -> Health:
        return CODES[self.code].health

    @property
    def next_step(self) -> str:
        return CODES[self.code].next_step

    def __lt__(self, other: "Finding") -> bool:
        order = [*CODES].index
        ours, theirs = ((order(f.code), f.node, f.gpu, f.detail) for f in (self, other))
        return ours < theirs


def of_error(error: str, gpu: str = "") -> Finding:
    if re.search(r"out of memory|busy or unavailable", error):
        return Finding("busy", error, gpu=gpu)
    if re.search(r"ECC|launch failure|illegal (memory|instruction)|hardware|NVLink", error):
        return Finding("cuda-error", error, gpu=gpu)
    return Finding("error", error, gpu=gpu)
