"""Findings for people, for schedulers and for monitoring."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from prometheus_client import CollectorRegistry, Gauge, generate_latest

from te_conformance.nodes import hosts
from te_conformance.nodes.findings import CORRUPTION, Finding, Health
from te_conformance.nodes.peers import grouped
from te_conformance.store import files

COLUMNS = ["finding", "node", "GPU", "detail [next step]"]
FEWEST_SHARING = 3
# `fleet --json` had these kinds before findings had codes.
_KINDS = {"slow", "bits", "software", "configured", "incomplete", "damaged", "missing", "stale"}


def rows(findings: Sequence[Finding]) -> list[list[str]]:
    """A finding that many GPUs share gets one row. A corrupting GPU always gets its own."""
    table = []
    for alike in grouped(findings, lambda f: (f.code, f.detail)):
        first, gpus = alike[0], sum(bool(finding.gpu) for finding in alike)
        places = [(finding.node, finding.gpu) for finding in alike]
        if len(alike) >= FEWEST_SHARING and first.code not in CORRUPTION:
            places = [(hosts.folded({f.node for f in alike}), f"{gpus} GPUs" * bool(gpus))]
        table += [[first.code, *place, f"{first.detail} [{first.next_step}]"] for place in places]
    return table


def bad_nodes(findings: Sequence[Finding]) -> str:
    """The nodes that failed or went untested. Other software is no reason to drain a node."""
    return hosts.folded({f.node for f in findings if f.health != Health.SOFTWARE_FAULT})


def as_json(finding: Finding) -> dict[str, str]:
    return {**vars(finding), "next_step": finding.next_step}


def kind(finding: Finding) -> str:
    code = "bits" if finding.code.startswith("bits") else finding.code
    return code if code in _KINDS else "failed"


def write_prometheus(
    path: Path, command: str, findings: Sequence[Finding], gauges: Mapping[str, tuple[str, int]]
) -> None:
    """`gauges` have a description and a value."""
    registry = CollectorRegistry()

    def gauge(name: str, description: str, *labels: str) -> Gauge:
        return Gauge(f"te_conformance_{command}_{name}", description, labels, registry=registry)

    for name, (description, value) in gauges.items():
        gauge(name, description).set(value)
    gauge("last_run_timestamp_seconds", "When it last ended").set_to_current_time()
    found = gauge("finding", "1 for each finding", "code", "next_step", "node", "gpu")
    for finding in findings:
        found.labels(finding.code, finding.next_step, finding.node, finding.gpu).set(1)
    files.write_text(path, generate_latest(registry).decode())
