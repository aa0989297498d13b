"""Watches the calls into TE's compiled part."""

import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from te_conformance.targets.base import Copy, Wrapper

# The attributes that hold a quantized tensor's elements, with one scale and in blocks.
_ROWS, _COLUMNS = ("_data", "_rowwise_data"), ("_transpose", "_columnwise_data")
_GEMMS = ("generic_gemm", "te_general_grouped_gemm")
_WORKSPACE = 12  # Its place among the arguments of both.


@contextmanager
def wrapped(wrapper: Wrapper) -> Iterator[None]:
    """Also where TE has imported a function by its name."""
    extension = import_module("transformer_engine_torch")
    names = {id(f): name for name, f in vars(extension).items() if inspect.isroutine(f)}
    homes = [vars(m) for name, m in sys.modules.items() if name.startswith("transformer_engine")]
    found = [
        (home, name, function)
        for home in homes
        for name, function in home.items()
        if id(function) in names and not name.startswith("__")
    ]
    for home, name, function in found:
        home[name] = partial(wrapper, names[id(function)], function)
    try:
        yield
    finally:
        for home, name, function in found:
            home[name] = function


def poisoning_workspaces(name: str, kernel: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """cuBLAS's workspaces are made once, so poisoning fresh memory does not reach them."""
    for workspace in _flat(args[_WORKSPACE]) if name in _GEMMS else ():
        workspace.fill_(0xFF)
    return kernel(*args, **kwargs)


@contextmanager
def copies() -> Iterator[list[Copy]]:
    made: list[Copy] = []
    latest: dict[int, tuple[Copy, Tensor]] = {}  # The tensor keeps its address from being reused.

    def read(buffers: list[Tensor | None]) -> None:
        for address in (buffer.data_ptr() for buffer in buffers if buffer is not None):
            if address in latest:
                latest[address][0].read = True

    def watch(name: str, kernel: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if name in _GEMMS:  # cuBLAS sums along the rows of a transposed A, and of a plain B.
            for operands, by_rows in ((args[0], args[1]), (args[2], not args[3])):
                read([_read_by_gemm(operand, by_rows) for operand in _flat(operands)])
        else:
            given = _flat(args if "gemm" in name else args[:1])
            read([b for x in given for b in (x if _is_bytes(x) else None, *_buffers(x))])
        results = kernel(*args, **kwargs)
        if name.startswith("create_empty") or "swizzle" in name:
            return results
        for result in _flat(results):
            rows, columns = (None, result) if name == "fp8_transpose" else _buffers(result)
            if columns is not None and hasattr(result, "_transpose"):
                rows = None  # The kernel that casts and transposes cannot leave it out.
            for direction, buffer in {"row-wise": rows, "column-wise": columns}.items():
                if buffer is not None and buffer.numel():
                    made.append(Copy(f"{name} made a {direction} copy {list(buffer.shape)}"))
                    latest[buffer.data_ptr()] = made[-1], buffer.detach()
        return results

    with wrapped(watch):
        yield made


def _read_by_gemm(operand: object, by_rows: bool) -> Tensor | None:
    """From Blackwell on, a tensor with one scale has no transposed copy, and needs none."""
    rows, columns = _buffers(operand)
    return rows if by_rows or columns is None else columns


def _buffers(x: object) -> list[Tensor | None]:
    own = getattr(x, "__dict__", {})
    rows, columns = (own.get(first, own.get(second)) for first, second in (_ROWS, _COLUMNS))
    return [rows, None if own.get("_transpose_invalid") else columns]


def _is_bytes(x: object) -> bool:
    return type(x) is Tensor and x.dtype == torch.uint8


def _flat(values: Any) -> list[Any]:
    if isinstance(values, list | tuple):
        return [leaf for value in values for leaf in _flat(value)]
    return [values]
