"""`te-conformance node`, `health` and `fleet`."""

import argparse
import json
import socket
import sys
from dataclasses import asdict
from datetime import timedelta
from pathlib import Path
from typing import Any

from te_conformance.cli.values import duration, gpu_count
from te_conformance.machine import inventory
from te_conformance.nodes import fleet, health, launch
from te_conformance.report import pages
from te_conformance.report.timings import aligned
from te_conformance.store import report_folder
from te_conformance.store.files import BadFile


def add_to(commands: Any) -> None:
    node = commands.add_parser(
        "node",
        help="run the checks on every GPU at once",
        epilog="All other arguments go to pytest.",
        allow_abbrev=False,
    )
    node.add_argument("--report", type=Path, required=True, metavar="DIR", help="to DIR/NODE/GPU/")
    node.add_argument("--node-name", default=socket.gethostname())
    node.add_argument("--require", action="append", default=[], help="as for pytest, or gpus=N")
    node.add_argument("--cpu", action="store_true", help="one run on the CPU instead")
    node.set_defaults(command=_node, pytest_args=[])

    check = commands.add_parser("health", help="the hardware checks on every GPU, within 45 s")
    check.add_argument("--gpus", type=int, default=0, help="fewer GPUs are a hardware fault")
    check.add_argument("--within", type=duration, default=health.SECONDS, metavar="DURATION")
    check.add_argument("--report", type=Path, metavar="DIR", help="keep each GPU's report")
    check.set_defaults(command=_health)

    many = commands.add_parser("fleet", help="find failed and outlier GPUs in a folder of reports")
    many.add_argument("folder", type=Path)
    many.add_argument(
        "--expect", type=Path, metavar="HOSTFILE", help="name missing and stale nodes"
    )
    many.add_argument("--max-age", type=duration, default=86400, help="of a report (default: 24h)")
    many.add_argument("--json", action="store_true", help="print JSON instead of a table")
    many.add_argument("--html", type=Path, metavar="FILE", help="also write a page")
    many.set_defaults(command=_fleet)


def _node(options: argparse.Namespace) -> int:
    uuids: list[str | None] = [None] if options.cpu else [s.uuid for s in inventory.visible()]
    root = options.report / options.node_name
    counts = [name for name in options.require if name.startswith("gpus=")]
    wanted = max([1, *map(gpu_count, counts)])
    refusal = root / "node" / launch.LOG
    refusal.unlink(missing_ok=True)
    if len(uuids) < wanted:
        message = f"ERROR: {wanted} GPU(s) are required, and {len(uuids)} are visible"
        for folder in root.glob("*"):
            report_folder.discard(folder)
        refusal.parent.mkdir(parents=True, exist_ok=True)
        refusal.write_text(message + "\n")  # For `fleet` to find.
        print(message, file=sys.stderr)
        return 1
    folders = {uuid: root / (uuid or "cpu") for uuid in uuids}
    required = [f"--require={name}" for name in options.require if name not in counts]
    print(f"running on {len(folders)} device(s); output goes to {root}/*/{launch.LOG}", flush=True)
    args = [*options.pytest_args, *required, f"--node-name={options.node_name}"]
    statuses = launch.run_on_each(folders, args)
    for uuid, status in statuses.items():
        word = "passed" if status == 0 else f"FAILED with status {status}"
        print(f"{folders[uuid]}: {word}: {launch.last_words(folders[uuid])}")
    return 1 if any(statuses.values()) else 0


def _health(options: argparse.Namespace) -> int:
    worst, *others = health.check(options.gpus, options.within, options.report)
    print(f"{worst}{f' (and {len(others)} more)' if others else ''}", flush=True)
    return worst.health


def _fleet(options: argparse.Namespace) -> int:
    hosts = fleet.read_hosts(options.expect) if options.expect else []
    cards, findings = fleet.read(options.folder)
    if not (cards or findings or hosts):
        raise BadFile(options.folder, "there is no report under it")
    findings += fleet.examine(cards)
    if hosts:
        findings += fleet.missing_or_stale(cards, hosts, timedelta(seconds=options.max_age))
    findings.sort()
    nodes = len({card.node for card in cards})
    headline = f"{len(findings)} finding(s) among {len(cards)} device(s) on {nodes} node(s)"
    if options.html:
        pages.render("fleet.html", options.html, headline=headline, findings=findings)
    if options.json:
        counts = {"version": 1, "nodes": nodes, "gpus": len(cards)}
        print(json.dumps({**counts, "findings": [asdict(f) for f in findings]}, indent=2))
    else:
        rows = [[f.kind, f.node, f.gpu, f.detail] for f in findings]
        print(*aligned([["finding", "node", "GPU", "detail"], *rows]), headline, sep="\n")
    return 1 if findings else 0
