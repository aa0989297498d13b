"""Checks and workloads that each release moved, retired or added, so upgrades do not fail runs.

Each table maps a pattern to the release that made the change. Only `*` is special in a pattern. A
workload whose `version` was raised needs no entry: its baseline records the older version.
"""

from collections.abc import Mapping

from packaging.version import InvalidVersion, Version

from te_conformance import __version__
from te_conformance.spec.patterns import names
from te_conformance.store.baselines import SUITE, Entry
from te_conformance.store.results import Setting

# Checks, as `name[target-parameters]`. One that was renamed is retired under its old name.
MOVED_TO_FULL: dict[str, str] = {
    "test_compiled_errs_as_eager_does[*-inductor-*]": "0.2.0",
    "test_generation_speed[*-generate_small-*]": "0.2.0",
    "test_module_speed[*-Linear_128-bf16_block_scaling_e4m3]": "0.2.0",
    "test_module_speed[*-Linear_128-bf16_mxfp8_e4m3]": "0.2.0",
    "test_module_speed[*-Linear_128-bf16_nvfp4]": "0.2.0",
}
RETIRED_CHECKS: dict[str, str] = {}

# Workloads, as `target/workload-precision`. A retired one's check goes in the table above too.
ADDED_WORKLOADS: dict[str, str] = {
    "te/step_llama-*": "0.3.0",
    "te/step_moe-*": "0.3.0",
    "te/update_*": "0.3.0",
    "te/attention_*": "0.3.0",
    "te/grouped_gemm_*": "0.3.0",
}
RETIRED_WORKLOADS: dict[str, str] = {}

# The only release that did not record its version in baselines.
FIRST_RELEASE = "0.1.0"


def why_absent(check: str, before: Setting, after: Setting, level: str) -> str | None:
    """Explains a check missing at `level`, if an upgrade between the two runs removed it."""
    if release := _changed(RETIRED_CHECKS, check, before.suite, after.suite):
        return f"retired in te-conformance {release}"
    release = _changed(MOVED_TO_FULL, check, before.suite, after.suite)
    if release and before.level == after.level == level == "quick":
        return f"moved to --level full in te-conformance {release}"
    return None


def is_newer(key: str, version: int, baseline: Mapping[str, Entry]) -> bool:
    """Whether the release that saved the baseline did not have this version of the workload."""
    if key in baseline:
        return baseline[key].workload_version < version
    # One old entry is enough: re-saving some timings does not update the others.
    return any(_changed(ADDED_WORKLOADS, key, _saved_by(entry)) for entry in baseline.values())


def is_retired(key: str, entry: Entry) -> bool:
    return _changed(RETIRED_WORKLOADS, key, _saved_by(entry)) is not None


def _saved_by(entry: Entry) -> str:
    return entry.conditions.stack.get(SUITE, FIRST_RELEASE)


def _changed(table: Mapping[str, str], key: str, old: str, new: str = __version__) -> str | None:
    """The release after `old`, and up to `new`, that the table gives for `key`."""
    try:
        after, until = Version(old), Version(new)
    except InvalidVersion:  # Not written by a released version.
        return None
    for pattern, release in table.items():
        if names(pattern, key) and after < Version(release) <= until:
            return release
    return None
