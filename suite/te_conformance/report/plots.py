"""The report's plots, as SVG images that need no other file."""

import base64
import io
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator, PercentFormatter

from te_conformance.report.timings import sweep
from te_conformance.store.results import Results, Training
from te_conformance.store.timings import TimingResult

MOST_BARS, LONGEST_LABEL = 12, 60
_STYLE = {
    "text.parse_math": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    "legend.fontsize": 8,
    "font.size": 9,
    "axes.formatter.use_mathtext": False,
}


def plots(results: Results) -> dict[str, str]:
    """Data URIs by title. A plot without data is left out."""
    images: dict[str, str] = {}
    runs = [(c.target, run) for c in results.checks for run in c.evidence.training]
    with rc_context(_STYLE):  # type: ignore[arg-type]
        with _plot(images, "How much of each limit was used") as axes:
            _limits(axes, results)
        with _plot(images, "Training loss") as axes:
            _losses(axes, runs)
        with _plot(images, "Delayed scales over time") as axes:
            _scales(axes, runs)
        with _plot(images, "Largest changes against the baseline") as axes:
            _against_baseline(axes, results.timings)
        with _plot(images, "Where an FP8 Linear beats BF16") as axes:
            _break_even(axes, results.timings)
    return images


@contextmanager
def _plot(images: dict[str, str], title: str) -> Iterator[Axes]:
    figure = Figure(figsize=(5.4, 3), layout="constrained")
    axes = figure.subplots()
    yield axes
    if axes.has_data():
        if axes.get_legend_handles_labels()[0]:
            axes.legend()
        svg = io.BytesIO()
        figure.savefig(svg, format="svg", metadata={"Date": None})
        images[title] = f"data:image/svg+xml;base64,{base64.b64encode(svg.getvalue()).decode()}"


def _logarithmic(axes: Axes) -> None:
    axes.set_yscale("log")
    axes.yaxis.set_major_formatter("{x:g}")
    axes.yaxis.set_minor_locator(NullLocator())


def _limits(axes: Axes, results: Results) -> None:
    shares: dict[str, list[float]] = {}
    for check in results.checks:
        measures = [m for m in check.measures if m.is_tolerance or not m.passed]
        if measures and check.outcome != "xfailed":
            worst = max(1.2 if m.used is None else min(m.used, 1.2) for m in measures)
            shares.setdefault(check.kind, []).append(worst)
    for row, used in enumerate(shares.values()):
        heights = [row + (index * 0.618 % 1 - 0.5) / 2 for index in range(len(used))]
        axes.scatter(used, heights, 8, ["C3" if share > 1 else "C0" for share in used], alpha=0.6)
    if shares:
        axes.axvline(1, color="C3", linewidth=1)
        axes.set_xlim(left=-0.03)
        axes.set_yticks(range(len(shares)), list(shares))
        axes.xaxis.set_major_formatter(PercentFormatter(1))
        axes.set_xlabel("each check's closest tolerance; failures beyond 120% are drawn there")


def _losses(axes: Axes, runs: Sequence[tuple[str, Training]]) -> None:
    for target, run in runs:
        style = "--" if run.precision.endswith("bf16") else "-"
        axes.plot(_gaps(run.losses), style, linewidth=1, label=f"{target} {run.precision}")
    axes.set(xlabel="step", ylabel="loss")


def _scales(axes: Axes, runs: Sequence[tuple[str, Training]]) -> None:
    target, run = next(((target, run) for target, run in runs if run.operands), (None, None))
    if run is None:
        return
    for color, kind in enumerate(("input", "weight", "gradient")):
        series = [operand.scales for name, operand in run.operands.items() if name.endswith(kind)]
        for index, scales in enumerate(series):
            axes.plot(_gaps(scales), f"C{color}", linewidth=0.7, label=None if index else kind)
    _logarithmic(axes)
    axes.set(xlabel=f"step ({target} {run.precision})", ylabel="scale")


def _against_baseline(axes: Axes, timings: Sequence[TimingResult]) -> None:
    changes = {timing.key: (timing.ratio - 1, timing.verdict) for timing in timings if timing.ratio}
    shown = sorted(changes, key=lambda key: abs(changes[key][0]))[-MOST_BARS:]
    for word, color in {"same": "C0", "faster": "C2", "inconclusive": "C7", "slower": "C3"}.items():
        if bars := {i: changes[key][0] for i, key in enumerate(shown) if changes[key][1] == word}:
            axes.barh(list(bars), list(bars.values()), color=color, label=word)
    axes.set_yticks(range(len(shown)), [key[:LONGEST_LABEL] for key in shown], fontsize=6)
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    axes.margins(x=0.35)  # Room for the legend.
    axes.set_xlabel("time over the baseline's median")


def _break_even(axes: Axes, timings: Sequence[TimingResult]) -> None:
    for target in dict.fromkeys(timing.target for timing in timings):
        if points := sweep([timing for timing in timings if timing.target == target]):
            sides, speedups, _ = zip(*points, strict=True)
            axes.plot(sides, speedups, "o-", label=target)
            axes.axhline(1, color="C7", linewidth=1)
            axes.set_xticks(sides)
    axes.set(xlabel="M = K = N", ylabel="speed of FP8 over BF16")


def _gaps(values: Sequence[float | None]) -> list[float]:
    return [float("nan") if value is None else value for value in values]
