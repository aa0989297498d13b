"""Chooses TE's attention backend, and tells a call that it declines from a backend that is lost."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Any
from unittest import mock

import torch

from te_conformance.targets.base import Declined
from te_conformance.targets.te import compat

_SWITCHES = {name: f"NVTE_{name.upper()}_ATTN" for name in ("flash", "fused", "unfused")}
_NO_BACKEND = "No dot product attention"
_CUDNN_CAPABILITY = (8, 0)


@contextmanager
def attention_backend(backend: str) -> Iterator[None]:
    """Switches the other backends off, or none for `default`."""
    try:
        with _only(backend):
            yield
    except ValueError as error:
        if _NO_BACKEND not in str(error):
            raise
        if _should_work(backend) and not _takes_plain_attention(backend):
            raise AssertionError(
                f"TE declines {backend} attention even for a plain causal call in BF16, which this "
                "GPU supports; NVTE_DEBUG=1 NVTE_DEBUG_LEVEL=2 makes TE say why"
            ) from error
        raise Declined(f"TE declines {backend} attention for this case") from error


def choose_again() -> None:
    """TE keeps its last choice of backend, also when a switch has changed."""
    _home()._attention_backends["backend_selection_requires_update"] = True


def _home() -> Any:
    """TE keeps its choice of backend, and ALiBi's slopes, in the module that defines the class."""
    return import_module(import_module("transformer_engine.pytorch").DotProductAttention.__module__)


@contextmanager
def _only(backend: str) -> Iterator[None]:
    off = {switch: "0" for name, switch in _SWITCHES.items() if backend not in (name, "default")}
    choose_again()
    try:
        with mock.patch.dict(os.environ, off), mock.patch.dict(_home()._alibi_cache):
            yield
    finally:
        choose_again()


def _should_work(backend: str) -> bool:
    """FlashAttention is a package of its own, and the user may have switched any backend off."""
    if backend == "flash" or os.getenv(_SWITCHES.get(backend, _SWITCHES["unfused"])) == "0":
        return False
    too_old = torch.cuda.is_available() and torch.cuda.get_device_capability() < _CUDNN_CAPABILITY
    return not too_old


def _takes_plain_attention(backend: str) -> bool:
    te = import_module("transformer_engine.pytorch")
    device = "cuda" if torch.cuda.is_available() else "cpu"
    qkv = [torch.zeros(128, 2, 2, 64, dtype=torch.bfloat16, device=device) for _ in range(3)]
    # Some releases have no deterministic kernel for Blackwell, which a user may ask for.
    with _only(backend), mock.patch.dict(os.environ, NVTE_ALLOW_NONDETERMINISTIC_ALGO="1"):
        try:
            with compat.autocast(enabled=False):
                te.DotProductAttention(2, 64)(*qkv)
        except ValueError as error:
            if _NO_BACKEND not in str(error):
                raise
            return False
    return True
