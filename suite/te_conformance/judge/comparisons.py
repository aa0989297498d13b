"""The tensors behind a missed limit, from which a reproducer can judge a call again."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Literal

from torch import Tensor

from te_conformance.judge.measure import Measure


@dataclass(frozen=True)
class Comparison:
    """The error is `got - expected`, and the statistic says what must be within the limits.

    elements: each error, within `scale`.
    distance: the norm of the errors times `scale`.
    gain: one plus the sum of the errors times `scale`.
    """

    statistic: Literal["elements", "distance", "gain"]
    got: Tensor
    expected: Tensor
    scale: Tensor | float = 0.0
    sample: tuple[Tensor, Tensor, int] | None = None
    """The rows and columns of `got` that `expected` holds, and the length of a whole row."""


Listener = Callable[[Measure, Comparison], None]
_LISTENERS: list[Listener] = []


def explained(measure: Measure, comparison: Comparison) -> Measure:
    for listener in _LISTENERS if not measure.passed else ():
        listener(measure, comparison)
    return measure


@contextmanager
def listening(listener: Listener) -> Iterator[None]:
    _LISTENERS.append(listener)
    try:
        yield
    finally:
        _LISTENERS.remove(listener)
