"""The table of timings, and what it says about FP8 against BF16."""

from collections.abc import Iterable, Sequence
from itertools import takewhile

from te_conformance.spec import CURRENT, DELAYED, IN_BLOCKS
from te_conformance.store.timings import SWEEP, UNFUSED, TimingResult

SUMMARY_ROWS = 10
_COLUMNS = {"bf16": "BF16"} | {
    str(p): p.recipe.scaling for p in (DELAYED, CURRENT, *IN_BLOCKS) if p.recipe
}
_HEADINGS = ["benchmark", "ms", "spread", "host ms", "peak MiB", "rate", "vs BF16", "vs baseline"]
EXPLANATION = (
    "Spread is the scatter of this run's samples, as a share of their median. Peak is the card's "
    "dense tensor-core rate. “vs BF16” is against the same work in BF16 in this run. “vs baseline” "
    "is the change in time against the median of the baseline's runs, so + is slower."
)


def rows(results: Sequence[TimingResult]) -> list[Sequence[str]]:
    return _without_empty_columns([_HEADINGS, *(_row(result, results) for result in results)])


def table(results: Sequence[TimingResult]) -> list[str]:
    return aligned(rows(results))


def summary(results: Sequence[TimingResult]) -> list[str]:
    """The main workloads of one target: each one's BF16 time, and each recipe's speed over it."""
    if not results:
        return []
    target = min((result.target for result in results), key=lambda name: (name != "te", name))
    own = [result for result in results if result.target == target]
    workloads: dict[str, dict[str, TimingResult]] = {}
    for result in sorted(own, key=lambda result: (result.verdict != "slower", not result.is_step)):
        workloads.setdefault(result.workload, {})[result.precision] = result
    if len(workloads) > SUMMARY_ROWS:
        workloads = {
            name: row for name, row in workloads.items() if _is_main(name, row)
        } or workloads
    table = [[f"target {target}", *_COLUMNS.values(), "vs baseline"]] + [
        [name, *(_cell(row[p], own) if p in row else "" for p in _COLUMNS), _worst(row.values())]
        for name, row in list(workloads.items())[:SUMMARY_ROWS]
    ]
    legend = "x: speed over BF16" + "; *: emulated" * any(result.emulated for result in own)
    legend += "; %: time over the baseline's" * any("%" in row[-1] for row in table)
    return [*aligned(table), f"{legend}; -v shows all {len(results)} timings", *_break_even(own)]


def _is_main(workload: str, by_precision: dict[str, TimingResult]) -> bool:
    paired = "bf16" in by_precision and len(by_precision) > 1
    slower = any(result.verdict == "slower" for result in by_precision.values())
    return slower or (paired and not workload.startswith(SWEEP) and not workload.endswith(UNFUSED))


def _cell(result: TimingResult, among: Sequence[TimingResult]) -> str:
    faster = speedup(result, among)
    text = f"{faster:.2f}x" if faster else f"{result.entry.median_ms:.4g} ms"
    return text + "*" * result.emulated


def _worst(results: Iterable[TimingResult]) -> str:
    order = ["slower", "inconclusive", "no baseline", "faster", "same", None]
    worst = min(results, key=lambda result: order.index(result.verdict))
    if worst.ratio and worst.verdict in ("slower", "faster"):
        return f"{worst.verdict} {worst.ratio - 1:+.0%}"
    return worst.verdict or ""


def findings(results: Sequence[TimingResult]) -> list[str]:
    lines = []
    for target in dict.fromkeys(result.target for result in results):
        own = [result for result in results if result.target == target]
        lines += [
            f"{target}: {line}" for line in (*_break_even(own), *_fusion(own), *_weights(own))
        ]
    if ratios := [result.over_do_bench for result in results if result.over_do_bench]:
        lines.append(f"kernel times over Triton's do_bench: {min(ratios):.3f} to {max(ratios):.3f}")
    return lines


def aligned(rows: Sequence[Sequence[str]]) -> list[str]:
    columns = zip(*_without_empty_columns(rows), strict=True)
    padded = [[cell.ljust(max(map(len, column))) for cell in column] for column in columns]
    return ["  ".join(row).rstrip() for row in zip(*padded, strict=True)]


def sweep(results: Sequence[TimingResult]) -> list[tuple[int, float, bool]]:
    """Each size, FP8's speed over BF16's there, and whether FP8 is bound by the host."""
    return sorted(
        (int(result.workload.removeprefix(SWEEP)), faster, result.host_bound)
        for result in results
        if result.workload.startswith(SWEEP) and (faster := speedup(result, results))
    )


def _without_empty_columns(rows: Sequence[Sequence[str]]) -> list[Sequence[str]]:
    return list(
        zip(*(column for column in zip(*rows, strict=True) if any(column[1:])), strict=True)
    )


def speedup(result: TimingResult, among: Iterable[TimingResult]) -> float | None:
    if result.precision == "bf16":
        return None
    return _speedup_over(f"{result.target}/{result.workload}-bf16", result, among)


def _speedup_over(key: str, result: TimingResult, among: Iterable[TimingResult]) -> float | None:
    return next((r.entry.median_ms / result.entry.median_ms for r in among if r.key == key), None)


def _row(result: TimingResult, results: Sequence[TimingResult]) -> list[str]:
    run, faster = result.entry.runs[0], speedup(result, results)
    rate = ""
    if result.rate:
        rate = f"{result.rate:,.0f}" if result.rate >= 100 else f"{result.rate:.3g}"
        rate += f" {result.unit}"
    if result.share_of_peak:
        rate += f" ({result.share_of_peak:.0%} of peak)"
    return [
        result.key + " (emulated)" * result.emulated,
        f"{run.median_ms:.4g}",
        f"±{result.spread:.1%}",
        f"{run.host_ms:.3g}{' (bound)' * result.host_bound}" if run.host_ms else "",
        f"{result.entry.peak_memory_bytes / 2**20:.1f}",
        rate,
        f"{faster:.2f}x speed" if faster else "",
        (result.verdict or "") + (f" ({result.ratio - 1:+.1%} time)" if result.ratio else ""),
    ]


def _break_even(results: Sequence[TimingResult]) -> list[str]:
    points = sweep(results)
    if not points:
        return []
    winning = list(takewhile(lambda point: point[1] > 1, reversed(points)))
    if winning:
        line = f"an FP8 Linear beats BF16 from M = K = N = {winning[-1][0]}"
    else:
        line = f"an FP8 Linear does not beat BF16 at M = K = N = {points[-1][0]}, the largest tried"
    if bound := [str(side) for side, faster, host_bound in points if host_bound and faster <= 1]:
        line += f"; at {', '.join(bound)} it is bound by the host, not the GPU"
    return [line]


def _fusion(results: Sequence[TimingResult]) -> list[str]:
    gains = [
        f"{r.workload}-{r.precision} {gain:.2f}x"
        for r in results
        if (gain := _speedup_over(f"{r.target}/{r.workload}{UNFUSED}-{r.precision}", r, results))
    ]
    return [f"speed of fused over unfused: {', '.join(gains)}"] if gains else []


def _weights(results: Sequence[TimingResult]) -> list[str]:
    sizes = [f"{r.precision} {r.weight_bytes / 2**20:.1f} MiB" for r in results if r.weight_bytes]
    return [f"weights for generation: {', '.join(sizes)}"] if sizes else []
