"""What one benchmark found in one run."""

from typing import Any

from te_conformance.store.baselines import Entry
from te_conformance.store.files import Strict

# Workloads are related by their names.
STEP, SWEEP, UNFUSED = "step_", "sweep_", "_unfused"
# How the subjects of the measures begin that judge a timing against its baseline.
SLOWER, PEAK_MEMORY, HAS_BASELINE = "slower:", "peak memory in MiB", "baselines for this benchmark"


class TimingResult(Strict):
    target: str
    workload: str
    precision: str
    entry: Entry
    emulated: bool = False
    spread: float
    host_bound: bool
    rate: float | None
    unit: str
    share_of_peak: float | None
    over_do_bench: float | None
    weight_bytes: int | None
    telemetry: dict[str, Any]
    disturbance: str | None
    verdict: str | None = None
    """None unless the run compares with a baseline."""
    cause: str = ""
    ratio: float | None = None

    @property
    def key(self) -> str:
        return f"{self.target}/{self.workload}-{self.precision}"

    @property
    def is_step(self) -> bool:
        """Whether it times a whole training step."""
        return self.workload.startswith(STEP)
