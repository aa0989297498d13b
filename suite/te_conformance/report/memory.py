"""Why FP8 takes more memory, or less: the bytes that layers hold, by recipe and against BF16."""

from collections.abc import Iterable, Sequence
from typing import Any

from te_conformance.spec import RECIPES
from te_conformance.store.results import Check, Held

EXPLANATION = (
    "These bytes are held between the forward and the backward pass. FP8 saves on each token, "
    "because a GEMM's input is kept in one byte or less. It costs on each parameter, because the "
    "weight stays in 16 bits beside its casts, unless it is made under quantized_model_init. "
    "Gradients and optimizer state come on top, and do not depend on the recipe."
)


def tables(checks: Iterable[Check]) -> dict[str, list[Sequence[str]]]:
    """By title. The layers of a user's model replace the suite's own."""
    measured = [check for check in checks if check.evidence.memory]
    own = [check for check in measured if check.name.startswith("test_a_models_")]
    held = [layer for check in own or measured for layer in check.evidence.memory]
    parts = {"Bytes for each token": "for_a_token", "Bytes for each parameter": "for_a_parameter"}
    return {title: _table(held, part) for title, part in parts.items() if held}


def _table(held: Sequence[Held], part: str) -> list[Sequence[str]]:
    recipes = [name for name in ("bf16", *RECIPES) if any(h.recipe == name for h in held)]
    found = {(h.layer, h.options, h.recipe): getattr(h, part) for h in held}

    def cell(layer: str, options: str, recipe: str) -> str:
        value, plain = found.get((layer, options, recipe)), found.get((layer, "", "bf16"))
        if value is None:
            return ""
        compared = plain and (options or recipe != "bf16")
        return f"{value:.4g}" + (f" ({value / plain:.2f}x)" if compared else "")

    rows = [
        [layer, options, *(cell(layer, options, recipe) for recipe in recipes)]
        for layer, options in sorted({key[:2] for key, value in found.items() if value is not None})
        if options in ("", "quantized_model_init") or _differs(found, layer, options)
    ]
    return [["layer (x: against plain BF16)", "with", *recipes], *rows]


def _differs(found: dict[tuple[str, str, str], Any], layer: str, options: str) -> bool:
    return any(
        round(value, 1) != round(found.get((layer, "", recipe), -1), 1)
        for (own, given, recipe), value in found.items()
        if (own, given) == (layer, options) and value is not None
    )
