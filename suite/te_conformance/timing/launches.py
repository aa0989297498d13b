"""Counts the calls that launch kernels. Each costs the host some microseconds."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from te_conformance.targets.base import Parts, Target

_QUERIES = ("get_", "is_", "create_empty")


class _Counter(TorchDispatchMode):
    """A profiler would see the kernels themselves, but CUPTI slows every launch that follows."""

    launches = 0

    def __torch_dispatch__(self, operator: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.launches += not (operator.is_view or "empty" in operator.name())
        with torch._C.DisableTorchFunction():  # Its overrides have seen this call already.
            return operator(*args, **(kwargs or {}))

    def as_one(self, name: str, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        before = self.launches
        result = function(*args, **kwargs)
        self.launches = before + (not name.startswith(_QUERIES))
        return result


def count(call: Callable[[], object], target: Target) -> int:
    """torch's operators, as they run without compiling, and the functions of TE's compiled part."""
    counter = _Counter()
    of_te = target.around_kernels(counter.as_one) if isinstance(target, Parts) else nullcontext()
    with torch.compiler.set_stance("force_eager"), of_te, counter:
        call()
    return counter.launches
