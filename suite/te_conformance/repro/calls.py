"""A call into TE, written as the lines that make it again on saved copies of its tensors."""

import io
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from te_conformance.judge.comparisons import Comparison
from te_conformance.judge.measure import Measure
from te_conformance.repro.script import DEVICE, NoScript, Script

# More would not go into a bug report.
MOST_BYTES = 2**28

_JUDGEMENTS = {
    "elements": [
        "wrong = ((error.abs() > scale) | error.isnan()).nonzero().flatten()",
        'print(f"{len(wrong)} of {len(got)} elements are outside their tolerance")',
        "is_wrong, shown = len(wrong) > 0, wrong[:6]",
    ],
    "distance": ["distance = (error * scale).norm().item()"],
    "gain": ["gain = 1 + (error * scale).sum().item()"],
}


@dataclass
class Call:
    """Its lines run once for each entry of `history`, which they know as `given`."""

    callee: str
    imports: list[str]
    setup: list[str] = field(default_factory=list)
    lines: list[str] = field(default_factory=list)
    history: list[dict[str, Any]] = field(default_factory=lambda: [{}])
    results: list[str] = field(default_factory=list)
    """Expressions for the tensors that a check may judge."""
    incoming: dict[str, str] = field(default_factory=dict)
    """For each output that got a gradient, that gradient."""
    has_state: bool = False
    obstacle: str = ""
    raised: Exception | None = None

    def source(self, value: Any, name: str) -> str:
        """The Python source of an argument. Tensors are saved under their names."""
        if type(value) in (Tensor, nn.Parameter):
            self.history[-1][name] = _copy(value)
            self.results += [f'given["{name}"].grad', f'given["{name}"]']
            return f'given["{name}"]'
        if isinstance(value, list | tuple):
            items = "".join(f"{self.source(v, f'{name}.{i}')}, " for i, v in enumerate(value))
            return f"[{items[:-2]}]" if isinstance(value, list) else f"({items[:-1]})"
        if isinstance(value, torch.device):
            return "device"
        if isinstance(value, float) and not math.isfinite(value):
            return f'float("{value}")'
        if not isinstance(value, int | float | str | torch.dtype | None):
            self.obstacle = f"its call takes a {type(value).__name__}, which cannot be saved"
        return repr(value)

    def arguments(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> str:
        positional = [self.source(value, f"argument {i}") for i, value in enumerate(args)]
        return ", ".join([*positional, *(f"{n}={self.source(v, n)}" for n, v in kwargs.items())])

    def watch(self, outputs: Any) -> None:
        """Also saves the gradients that come back to them."""
        several, given = isinstance(outputs, list | tuple), self.history[-1]
        for index, output in enumerate(outputs if several else [outputs]):
            expression, name = f"outputs[{index}]" if several else "outputs", f"gradient {index}"

            def keep(gradient: Tensor, expression: str = expression, name: str = name) -> None:
                given[name], self.incoming[expression] = _copy(gradient), f'given["{name}"]'

            if isinstance(output, Tensor):
                self.results.insert(0, expression)
                if output.requires_grad:
                    output.register_hook(keep)

    def script(self, ending: Sequence[str] = (), **more: object) -> Script:
        if self.obstacle:
            raise NoScript(self.obstacle)
        outputs, gradients = ", ".join(self.incoming), ", ".join(self.incoming.values())
        backward = [f"torch.autograd.backward([{outputs}], [{gradients}])"] * bool(outputs)
        code = [
            *(
                "import os, sys",
                "from pathlib import Path",
                "import torch",
                *self.imports,
                "",
                DEVICE,
            ),
            'saved = torch.load(Path(__file__).with_suffix(".pt"), map_location=device)',
            *self.setup,
            'for given in saved["calls"]:',
            *(f"    {line}" for line in [*self.lines, *backward]),
            *ending,
        ]
        torch.save({"calls": self.history, **more}, file := io.BytesIO())
        if file.tell() > MOST_BYTES:
            raise NoScript(f"its tensors take more than {MOST_BYTES >> 20} MiB")
        return Script("\n".join(code), file.getvalue())

    def judged(self, measure: Measure, comparison: Comparison) -> Script | None:
        """None unless this call, made again, gives the very tensor that the check judged."""
        result = next(self._results_equal_to(comparison.got), None)
        if result is None:
            return None
        expected = comparison.expected.detach().cpu().double()
        scale = torch.as_tensor(comparison.scale).detach().cpu().double()
        scale = scale.expand_as(expected).flatten() if scale.dim() else scale
        more, picked = {"expected": expected.flatten(), "scale": scale}, ""
        if comparison.sample and expected.numel() < comparison.got.numel():
            rows, columns, width = comparison.sample
            more["sample"] = (rows[:, None] * width + columns).flatten()
            picked = '[saved["sample"]]'
        ending = [
            "",
            f"got = {result}.detach().flatten().double(){picked}",
            'expected, scale = saved["expected"], saved["scale"]',
            "is_same = (got == expected) | (got.isnan() & expected.isnan())",
            "error = (got - expected).masked_fill(is_same, 0)",
            *_JUDGEMENTS[comparison.statistic],
            *_within(comparison.statistic, measure),
            'print(f"  expected {expected[shown].tolist()}\\n  got      {got[shown].tolist()}")',
            "sys.exit(is_wrong)",
        ]
        return self.script(ending, **more)

    def _results_equal_to(self, got: Tensor) -> Iterator[str]:
        variables, wanted = self.script().run(), got.detach().cpu().double().flatten()
        for expression in dict.fromkeys(self.results):
            result = eval(expression, variables)
            if isinstance(result, Tensor) and result.numel() == len(wanted):
                values = result.detach().cpu().double().flatten()
                if torch.allclose(values, wanted, rtol=0, atol=0, equal_nan=True):
                    yield expression


def _within(statistic: str, measure: Measure) -> list[str]:
    if statistic == "elements":
        return []
    low = f"{measure.low!r} <= " * math.isfinite(measure.low)
    return [
        f'print(f"the {statistic} is {{{statistic}:.5g}}; allowed: {measure.allowed}")',
        f"is_wrong = not {low}{statistic} <= {measure.high!r}",
        "shown = error.abs().argsort(descending=True)[:6]",
    ]


def _copy(tensor: Tensor) -> Tensor:
    """A copy on the host with the same strides, which a kernel may mistake."""
    values = tensor.detach()
    if values.is_contiguous():
        return values.to("cpu", copy=True).requires_grad_(tensor.requires_grad)
    span = 1 + sum(
        (size - 1) * step for size, step in zip(values.shape, values.stride(), strict=True)
    )
    memory = values.as_strided([span], [1]).to("cpu", copy=True)
    return memory.as_strided(values.shape, values.stride()).requires_grad_(tensor.requires_grad)
