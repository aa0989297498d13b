"""`te-conformance baselines`: lists the stored baselines, shows one, or rebuilds one."""

import argparse
from pathlib import Path
from typing import Any

from te_conformance.report.timings import aligned
from te_conformance.store import baselines
from te_conformance.store.files import BadFile
from te_conformance.timing import rebuilding


def add_to(commands: Any) -> None:
    parser = commands.add_parser("baselines", help="list, show or rebuild the stored baselines")
    what = parser.add_mutually_exclusive_group()
    what.add_argument("model", nargs="?", help="a model as the list names it, or a file")
    what.add_argument(
        "--from",
        dest="reports",
        type=Path,
        nargs="+",
        action="extend",
        metavar="REPORT",
        help="save the timings of these reports as their model's baseline",
    )
    parser.add_argument("--baseline-note", metavar="TEXT", help="stored with what --from saves")
    parser.add_argument("--baselines", metavar="DIR", type=Path, help="default: ./baselines")
    parser.set_defaults(command=_run)


def _run(options: argparse.Namespace) -> int:
    if options.reports:
        folder = baselines.folders(options.baselines)[0]
        print(*rebuilding.rebuild(options.reports, folder, options.baseline_note), sep="\n")
        return 0
    if options.baseline_note:
        raise argparse.ArgumentTypeError("--baseline-note needs --from")
    if options.baselines and not options.baselines.is_dir():
        raise BadFile(options.baselines, "it is not a folder")
    if options.model is None:
        return _list(options.baselines)
    _show(baselines.find(options.model, options.baselines) or Path(options.model))
    return 0


def _list(site: Path | None) -> int:
    rows, status = [["model", "benchmarks", "file", "problem"]], 0
    for path in (p for folder in baselines.folders(site) for p in sorted(folder.glob("*.json"))):
        problem = "" if path == baselines.find(path.stem, site) else "hidden by the site's own"
        try:
            count = str(len(baselines.load(path).benchmarks))
        except BadFile as error:
            count, problem, status = "", str(error).removeprefix(f"{path}: "), 1
        rows.append([path.stem, count, str(path), problem])
    folders = " or ".join(map(str, baselines.folders(site)))
    print("\n".join(aligned(rows)) or f"There are no baselines in {folders}.")
    return status


def _show(path: Path) -> None:
    baseline = baselines.load(path)
    groups: dict[str, list[list[str]]] = {}
    for key, entry in baseline.benchmarks.items():
        facts = entry.conditions.facts.items()
        heading = ", ".join(f"{name} {'unknown' if v is None else v}" for name, v in facts)
        memory = f"{entry.peak_memory_bytes / 2**20:.1f}"
        row = [key, f"{entry.median_ms:.4g}", memory, str(len(entry.runs)), entry.note or ""]
        groups.setdefault(heading, []).append(row)
    print(f"{baseline.device}, from {path}")
    for heading, rows in groups.items():
        table = aligned([["benchmark", "ms", "peak MiB", "runs", "note"], *rows])
        print("", heading, *table, sep="\n")
