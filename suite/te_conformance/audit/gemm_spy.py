"""Detects torch GEMM calls with FP8 operands, and casts to FP8."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

_GEMMS = {"_scaled_mm", "_scaled_mm_v2", "mm", "addmm", "matmul", "linear"}
_FP8 = (torch.float8_e4m3fn, torch.float8_e5m2)


class GemmSpy(TorchFunctionMode):
    """A TorchFunctionMode, because a TorchDispatchMode changes which kernels torch picks."""

    saw_fp8 = saw_cast = False

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        if getattr(func, "__name__", "").partition(".")[0] in _GEMMS:
            self.saw_fp8 |= any(map(_holds_fp8, args))
        result = func(*args, **kwargs or {})
        self.saw_cast |= func is Tensor.to and result.dtype in _FP8
        return result


def _holds_fp8(x: object) -> bool:
    stored = getattr(x, "_data", x)  # torchao's wrapper shows the dtype from before the cast.
    return isinstance(stored, Tensor) and stored.dtype in _FP8
