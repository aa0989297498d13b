"""`te-conformance node`, `health` and `fleet`."""

import argparse
import json
import os
import socket
import sys
import threading
from dataclasses import replace
from datetime import timedelta
from itertools import pairwise
from pathlib import Path
from typing import Any

from te_conformance.machine import inventory
from te_conformance.nodes import corruption, fleet, health, hosts, launch, links, outputs
from te_conformance.nodes.findings import Finding
from te_conformance.nodes.superseded import NODE_FILE, Node
from te_conformance.option_values import duration, gpu_count
from te_conformance.report import pages
from te_conformance.report.timings import aligned
from te_conformance.store import files, report_folder
from te_conformance.store.files import BadFile

GRACE_SECONDS = 2.0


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
    check.add_argument("--within", type=duration, metavar="DURATION", help="the time limit")
    check.add_argument(
        "--soak",
        type=duration,
        metavar="DURATION",
        help="burn in for this long, then test the memory, training and the links",
    )
    check.add_argument("--report", type=Path, metavar="DIR", help="keep each GPU's report")
    check.add_argument("--json", action="store_true", help="print every finding, as JSON")
    check.set_defaults(command=_health)

    many = commands.add_parser("fleet", help="find failed and outlier GPUs in a folder of reports")
    many.add_argument("folder", type=Path)
    many.add_argument(
        "--expect", metavar="HOSTS", help="gpu[001-128], or a file; names missing and stale nodes"
    )
    many.add_argument("--max-age", type=duration, default=86400, help="of a report (default: 24h)")
    many.add_argument(
        "--clear",
        action="append",
        default=[],
        metavar="UUID",
        help="take a GPU off the list of those that got a wrong bit; repeatable",
    )
    instead = many.add_mutually_exclusive_group()
    instead.add_argument("--json", action="store_true", help="print JSON instead of a table")
    instead.add_argument("--bad-nodes", action="store_true", help="print them as a host list")
    many.add_argument("--html", type=Path, metavar="FILE", help="also write a page")
    many.set_defaults(command=_fleet)
    for command in (check, many):
        command.add_argument(
            "--prometheus", type=Path, metavar="FILE", help="also write node-exporter's textfile"
        )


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
        files.write_text(refusal, message + "\n")  # For `fleet` to find.
        print(message, file=sys.stderr)
        return 1
    folders = {uuid: root / (uuid or "cpu") for uuid in uuids}
    if not options.cpu:
        root.mkdir(parents=True, exist_ok=True)
        files.write(root / NODE_FILE, Node(gpus=inventory.installed()))
    required = [f"--require={name}" for name in options.require if name not in counts]
    print(f"running on {len(folders)} device(s); output goes to {root}/*/{launch.LOG}", flush=True)
    args = [*options.pytest_args, *required, f"--node-name={options.node_name}"]
    statuses = launch.run_on_each(folders, args)
    for uuid, status in statuses.items():
        word = "passed" if status == 0 else f"FAILED with status {status}"
        print(f"{folders[uuid]}: {word}: {launch.last_words(folders[uuid])}")
    passed = [uuid for uuid, status in statuses.items() if uuid and status == 0]
    broken = _is_full(options.pytest_args) and _links_broken(passed, root / "links" / launch.LOG)
    return 1 if broken or any(statuses.values()) else 0


def _is_full(args: list[str]) -> bool:
    return "--level=full" in args or ("--level", "full") in pairwise(args)


def _links_broken(uuids: list[str], log: Path) -> bool:
    finding = links.check(uuids)
    log.unlink(missing_ok=True)
    if finding:
        message = f"ERROR: {finding.code}: {finding.detail} {finding.gpu}".strip()
        log.parent.mkdir(exist_ok=True)
        files.write_text(log, message + "\n")  # For `fleet` to find.
        print(message)
    return finding is not None


def _health(options: argparse.Namespace) -> int:
    usual = options.soak + health.SECONDS_BESIDE_A_SOAK if options.soak else health.SECONDS
    seconds, node = options.within or usual, socket.gethostname()
    if options.soak and seconds <= options.soak:
        raise argparse.ArgumentTypeError("--within must be longer than --soak")
    verdict = health.Verdict([Finding("out-of-time", "it is stuck, perhaps on a file system")])

    def say() -> list[Finding]:
        findings = [replace(finding, node=node) for finding in verdict.findings]
        print(_health_json(verdict, findings) if options.json else verdict, flush=True)
        return findings

    def give_up() -> None:
        if not said:
            say()
        os._exit(verdict.health)

    said = False
    watchdog = threading.Timer(seconds + GRACE_SECONDS, give_up)
    watchdog.start()
    try:
        verdict = health.check(options.gpus, seconds, options.report, options.soak)
        findings, said = say(), True
        gauges = {
            "status": (
                "0 healthy, 1 hardware fault, 2 software fault, 3 untested",
                verdict.health,
            ),
            "gpus_tested": ("How many GPUs ran the checks", len(verdict.tested)),
        }
        if options.prometheus:
            try:
                outputs.write_prometheus(options.prometheus, "health", findings, gauges)
            except OSError as error:  # The exit code stays that of the GPUs.
                print(f"te-conformance: cannot write the metrics: {error}", file=sys.stderr)
    finally:
        watchdog.cancel()
    return verdict.health


def _health_json(verdict: health.Verdict, findings: list[Finding]) -> str:
    gpus = [
        {"gpu": s.uuid, "pci": s.pci, "tested": s.uuid in verdict.tested} for s in verdict.slots
    ]
    head = {"version": 1, "status": verdict.health.words, "reason": str(verdict), "gpus": gpus}
    return json.dumps({**head, "findings": [*map(outputs.as_json, findings)]}, indent=2)


def _fleet(options: argparse.Namespace) -> int:
    expected = hosts.expected(options.expect) if options.expect is not None else []
    reports = fleet.read(options.folder)
    cards, findings, charges = reports.cards, [*reports.unread], fleet.charges(reports.runs)
    register, unsaved = corruption.update(options.folder, charges, options.clear)
    if unsaved:
        print(f"te-conformance: cannot save {corruption.FILE}: {unsaved}", file=sys.stderr)
    if not (cards or findings or expected or register.listed):
        raise BadFile(options.folder, "there is no report under it")
    findings += fleet.examine(cards, charges, register, reports.replaced)
    if expected:
        findings += fleet.missing_or_stale(cards, expected, timedelta(seconds=options.max_age))
    findings.sort()
    nodes, rows = len({card.node for card in cards}), outputs.rows(findings)
    headline = f"{len(findings)} finding(s) among {len(cards)} device(s) on {nodes} node(s)"
    if reports.replaced:
        headline += f", and {len(reports.replaced)} that later jobs show to have been replaced"
    if options.json:
        listed = [{"kind": outputs.kind(f), **outputs.as_json(f)} for f in findings]
        counts = {"version": 1, "nodes": nodes, "gpus": len(cards)}
        print(json.dumps({**counts, "findings": listed}, indent=2))
    elif options.bad_nodes:
        print(outputs.bad_nodes(findings))
    else:
        print(*aligned([outputs.COLUMNS, *rows]) if rows else [], headline, sep="\n")
    if options.html:
        page = {"columns": outputs.COLUMNS, "rows": rows, "bad": outputs.bad_nodes(findings)}
        pages.render("fleet.html", options.html, headline=headline, **page)
    if options.prometheus:
        gauges = {"nodes": ("Nodes with a report", nodes), "gpus": ("GPUs with one", len(cards))}
        outputs.write_prometheus(options.prometheus, "fleet", findings, gauges)
    return 1 if findings else 0
