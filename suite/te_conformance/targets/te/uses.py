"""Ways of running TE's modules that need its private state."""

import gc
import inspect
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from importlib import import_module
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn

from te_conformance.spec.options import REPEATABLE
from te_conformance.targets.base import Work
from te_conformance.targets.te import compat
from te_conformance.targets.te.attention import choose_again


@contextmanager
def repeatable(switches: Mapping[str, str]) -> Iterator[None]:
    te = import_module("transformer_engine.pytorch")
    attention = import_module(te.DotProductAttention.__module__)
    # Under NVTE_TORCH_COMPILE=0 it may be TorchScript, whose random numbers depend on grad mode.
    fused = import_module("transformer_engine.pytorch.jit").bias_dropout_add_fused_train_
    if isinstance(fused, torch.jit.ScriptFunction):
        switches = {"NVTE_BIAS_DROPOUT_FUSION": "0", **switches}
    # Dynamo turns eager at its recompile limit, which could fall between the two runs of a pair.
    with (
        mock.patch.dict(os.environ, REPEATABLE | dict(switches)),
        torch.compiler.set_stance("force_eager"),
    ):
        choose_again()
        try:
            with mock.patch.dict(attention._alibi_cache):
                yield
        finally:
            choose_again()


def forget_recompute() -> None:
    """A checkpoint leaves global state: its kind, and a queue that only a backward pass empties."""
    distributed = import_module("transformer_engine.pytorch.distributed")
    vars(distributed)["_USE_REENTRANT_ACTIVATION_RECOMPUTE"] = True
    getattr(distributed.activation_recompute_forward, "_is_first_fp8_module", []).clear()


def forget_process_groups() -> None:
    """TE's caches keep a destroyed group alive, and with it gloo's threads, which poll."""
    distributed = import_module("transformer_engine.pytorch.distributed")
    distributed.get_distributed_world_size.cache_clear()
    distributed.get_distributed_rank.cache_clear()


def capture_was_cut_short() -> bool:
    """`make_graphed_callables` then leaves the modules' class wrapped in its autocast."""
    return import_module("transformer_engine.pytorch.graph").is_graph_capturing()


def overwrite_bytes(parameter: Any, values: Tensor) -> None:
    quantizer = parameter._get_quantizer().copy()
    quantizer.set_usage(rowwise=True, columnwise=False)
    cast = quantizer(values)
    parameter._data.copy_(cast._data)
    parameter._scale_inv.copy_(cast._scale_inv)
    parameter._reset_caches()


def graphed(
    modules: Sequence[nn.Module], samples: Sequence[Tensor], recipe: object, cached: bool
) -> None:
    _captured(modules, tuple((x,) for x in samples), compat.graph_options(recipe, cached))


def pipelined(
    modules: Sequence[nn.Module], samples: Sequence[Tensor], recipe: object, cached: bool
) -> Sequence[Callable[..., Tensor]]:
    """With the arguments that Megatron gives, in its spelling. Inputs go by the keyword `x`."""
    microbatches = len(samples) // len(modules)
    options = {"fp8_enabled": bool(recipe), "fp8_recipe": recipe, "fp8_weight_caching": cached}
    options |= {"_order": [1] * microbatches + [-1] * microbatches, "num_warmup_iters": 2}
    options |= {"sample_kwargs": tuple({"x": x} for x in samples)}
    make = import_module("transformer_engine.pytorch").make_graphed_callables
    if "_num_layers_per_chunk" in inspect.signature(make).parameters:
        options["_num_layers_per_chunk"] = [len(modules)]
    return _captured(modules, ((),) * len(samples), options)


def _captured(modules: Sequence[nn.Module], samples: object, options: Mapping[str, object]) -> Any:
    make = import_module("transformer_engine.pytorch").make_graphed_callables
    kind, graph = type(modules[0]), import_module("transformer_engine.pytorch.graph")
    gc.disable()  # Freeing an earlier graph during a capture would end the capture.
    try:  # TE wraps the class's call and sets a global flag, and undoes neither if it raises.
        with mock.patch.object(kind, "__call__", kind.__call__):
            return make(tuple(modules), samples, allow_unused_input=True, **options)
    finally:
        graph.set_capture_end()
        gc.enable()


@contextmanager
def counting(state: Any, weights: Sequence[Tensor]) -> Iterator[Work]:
    extension, work = import_module("transformer_engine_torch"), Work()
    quantize, update = extension.quantize, state.reduce_and_update_fp8_tensors
    addresses = {weight.data_ptr() for weight in weights}

    def counted_cast(x: Tensor, *args: object, **kwargs: object) -> object:
        work.weight_casts += type(x) in (Tensor, nn.Parameter) and x.data_ptr() in addresses
        return quantize(x, *args, **kwargs)

    def counted_update(forward: bool = True) -> None:
        work.scale_updates["forward" if forward else "backward"] += 1
        update(forward)

    with (
        mock.patch.object(extension, "quantize", counted_cast),
        mock.patch.object(state, "reduce_and_update_fp8_tensors", counted_update),
    ):
        yield work
