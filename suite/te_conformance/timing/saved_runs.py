"""Our timings inside pytest-benchmark's own files, for `--benchmark-compare=ID`."""

from collections.abc import Iterable, Mapping
from typing import Any

from te_conformance.store.baselines import Entry
from te_conformance.store.timings import TimingResult


def extra_info(result: TimingResult, model: str) -> dict[str, Any]:
    return result.model_dump(mode="json") | {"model": model}


def is_ours(extra_info: Mapping[str, Any]) -> bool:
    return "entry" in extra_info and "workload" in extra_info


def entries(benchmarks: Iterable[Mapping[str, Any]], model: str) -> dict[str, Entry]:
    """Raises ValueError if they are unusable. Release 0.1.0 did not store the model."""
    found = {}
    for info in filter(is_ours, (benchmark.get("extra_info", {}) for benchmark in benchmarks)):
        if info.get("model", model) != model:
            raise ValueError(f"it was measured on {info['model']}, not on {model}")
        result = TimingResult.model_validate({k: v for k, v in info.items() if k != "model"})
        found[result.key] = result.entry
    if not found:
        raise ValueError("no readable run with that id holds timings of this suite")
    return found
