"""What is said about a user's model: its layers, how much of it was checked, and its speed."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from te_conformance.report.terminal import wrapped
from te_conformance.report.timings import aligned
from te_conformance.spec import BF16
from te_conformance.spec.models import TIMED, Sized
from te_conformance.store.models import Model
from te_conformance.store.results import Check, LayerSpeed
from te_conformance.store.timings import TimingResult

GEMM_CHECK = "test_a_models_gemm_is_right_in_every_tile"


def described(model: Model) -> list[str]:
    total = model.flops
    table = [["layer", "module", "in", "out", "tokens", "calls", "precision", "GEMM FLOPs"]] + [
        [
            layer.name,
            layer.module + f" x{layer.experts}" * (layer.experts > 1),
            *map(str, [layer.in_features, layer.out_features, layer.tokens]),
            f"{layer.calls:g}",
            layer.recipe or layer.dtype,
            f"{layer.flops / total:.1%}" if layer.flops else "",
        ]
        for layer in model.layers
    ]
    size = f", {model.parameters:,} parameters" if model.parameters else ""
    refused = [f"refused: {x.name}: {x.refusal}" for x in model.layers if x.refusal]
    return [f"{model.name}{size}", *aligned(table), *wrapped([*refused, *caveats(model)])]


def caveats(model: Model) -> list[str]:
    others = dict.fromkeys(call.module for call in model.other_calls)
    options = dict.fromkeys(word for layer in model.layers for word in layer.unchecked)
    gaps = [
        *([f"its other calls of {', '.join(others)}"] if others else []),
        *([f"the options {', '.join(options)}"] if options else []),
        *model.not_covered,
    ]
    parts = {"assumed": model.assumed, "not covered": gaps}
    return [f"{label}: {'; '.join(texts)}" for label, texts in parts.items() if texts]


def checked(model: Model, checks: Sequence[Check], target: str, most_tokens: int) -> str:
    """A GEMM counts once it has been judged, whatever came of that."""
    judged = {
        check.parameters
        for check in checks
        if (check.name, check.target) == (GEMM_CHECK, target)
        and check.outcome in ("passed", "failed")
    }
    left = [
        layer
        for layer in model.layers
        if not all(str(gemm) in judged for gemm in layer.sized(most_tokens).gemms)
    ]
    if not model.flops:
        return "it has no GEMM"
    # Rounded down, so that 100% means all.
    share = int(100 * (1 - sum(layer.flops for layer in left) / model.flops))
    line = f"{share}% of its GEMM FLOPs checked on {target}"
    if any(layer.tokens > most_tokens for layer in model.layers):
        line += f", with {most_tokens} tokens in place of its own"
    names = dict.fromkeys(layer.name for layer in left)
    return line + f"; not checked: {', '.join(names)}" * bool(left)


def speeds(
    model: Model, results: Iterable[TimingResult], target: str, most_tokens: int
) -> list[LayerSpeed]:
    times = {result.key: result.entry.median_ms for result in results}

    def time_of(sized: Sized) -> float | None:
        return times.get(f"{target}/{TIMED}{sized}")

    found, flops = [], 0.0
    for layer in model.layers:
        sized = layer.sized(most_tokens)
        own, bf16 = time_of(sized), time_of(replace(sized, precision=BF16))
        if own and bf16:
            names = {"model": model.name, "layer": layer.name, "precision": str(sized.precision)}
            found.append(LayerSpeed(**names, calls=layer.calls, ms=own, bf16_ms=bf16))
            flops += layer.flops
    return found if flops else []  # Norms alone say nothing about FP8.


def step(model: Model, layers: Sequence[LayerSpeed], target: str) -> str:
    ms, bf16_ms = _totals(layers)
    which = f"{len(layers)} of its {len(model.layers)} layers"
    return (
        f"{bf16_ms / ms:.2f}x the speed of BF16 on {target}, over {which} weighted for a step; "
        "this leaves out communication, attention and the optimizer"
    )


def speed_rows(layers: Sequence[LayerSpeed]) -> list[list[str]]:
    rows = [["model", "layer", "precision", "calls", "BF16 ms", "ms", "vs BF16"]]

    def times(ms: float, bf16_ms: float) -> list[str]:
        return [f"{bf16_ms:.4g}", f"{ms:.4g}", f"{bf16_ms / ms:.2f}x speed"]

    for model in dict.fromkeys(layer.model for layer in layers):
        own = [layer for layer in layers if layer.model == model]
        rows += [
            [model, x.layer, x.precision, f"{x.calls:g}", *times(x.ms, x.bf16_ms)] for x in own
        ]
        rows.append([model, "a step", "", "", *times(*_totals(own))])
    return rows if layers else []


def _totals(layers: Sequence[LayerSpeed]) -> tuple[float, float]:
    return sum(x.calls * x.ms for x in layers), sum(x.calls * x.bf16_ms for x in layers)
