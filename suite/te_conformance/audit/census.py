"""Counts the FLOPs of every GEMM in a forward pass, including those outside known layers."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.backends import mha
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import flop_registry

from te_conformance.audit import layers
from te_conformance.audit.layers.base import Layer


def _attention(query: Tensor, key: Tensor, value: Tensor, *_: object, **__: object) -> int:
    return 2 * query.shape[:-1].numel() * key.shape[-2] * (key.shape[-1] + value.shape[-1])


def _product(a: Tensor, b: Tensor, *_: object, **__: object) -> int:
    return 2 * a.numel() * (b.shape[-1] if b.dim() > 1 else 1)


# What PyTorch's counter has no formula for, in some or all releases.
_FORMULAS: dict[str, Callable[..., int]] = {
    "_scaled_dot_product_flash_attention_for_cpu": _attention,
    "_grouped_mm": _product,
    "_scaled_grouped_mm": _product,
    "grouped_mm_fallback": _product,
    "mv": _product,
}


@dataclass
class Census:
    """Forward FLOPs, by the name of the innermost module."""

    in_layers: Counter[str] = field(default_factory=Counter)
    other_weights: Counter[str] = field(default_factory=Counter)
    """GEMMs and convolutions with a weight, outside any layer."""
    activations: Counter[str] = field(default_factory=Counter)
    """Products without a weight, such as attention's."""
    uncounted: list[str] = field(default_factory=list)
    """Modules whose matrices went to a kernel that bypasses PyTorch's operators."""
    bypassed: set[str] = field(default_factory=set)
    """Layers whose weight another module multiplied by."""

    @property
    def weight_flops(self) -> int:
        return self.in_layers.total() + self.other_weights.total()

    @property
    def coverage(self) -> float:
        """The layers' share of all weight GEMMs."""
        return self.in_layers.total() / self.weight_flops if self.weight_flops else 1.0


@contextmanager
def counting(model: nn.Module) -> Iterator[Census]:
    found = layers.find(model)
    counter = _Counter(found)
    with ExitStack() as hooks:
        hooks.callback(mha.set_fastpath_enabled, mha.get_fastpath_enabled())
        mha.set_fastpath_enabled(False)  # It hides nn.MultiheadAttention's GEMMs in one operator.
        for layer in found.values():
            hooks.enter_context(layer.exposed())
        for name, module in model.named_modules():
            if not isinstance(module, torch.jit.ScriptModule):  # These take no hooks.
                enter = partial(counter.enter, name)
                hooks.enter_context(module.register_forward_pre_hook(enter, with_kwargs=True))
                hooks.enter_context(module.register_forward_hook(counter.leave, always_call=True))
        with counter:
            yield counter.census
    counter.census.uncounted = [
        name
        for name, module in counter.innermost.items()
        if (matrices := {p for p in module.parameters() if p.dim() > 1})
        and not (matrices & counter.read or name in found)
    ]
    counter.census.bypassed = {
        name for name, layer in found.items() if counter.multiplied & {*layer.module.parameters()}
    }


class _Counter(TorchDispatchMode):
    """A weight is a parameter, or whatever was computed from parameters alone."""

    def __init__(self, found: Mapping[str, Layer]) -> None:
        super().__init__()
        self.census, self._layers = Census(), found
        self.innermost: dict[str, nn.Module] = {}
        self.read: set[Tensor] = set()
        self.multiplied: set[Tensor] = set()
        self._running: list[str] = []
        self._sources: dict[StorageWeakRef, set[Tensor]] = {}

    def enter(self, name: str, module: nn.Module, args: Any, kwargs: Any) -> None:
        self.innermost[name] = module
        for outer in self._running:
            self.innermost.pop(outer, None)
        self._running.append(name)
        if layer := self._layers.get(name):
            self.census.in_layers[name] += layer.flops(layer.call(args, kwargs))

    def leave(self, *_: object) -> None:
        self._running.pop()

    def __torch_dispatch__(
        self, func: Any, types: object, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **kwargs or {})
        inputs = list(_floats((args, kwargs)))
        sources = [self._sources_of(x) for x in inputs]
        parameters: set[Tensor] = set().union(*sources)
        if not func.is_view:
            self.read |= parameters
        derived = all(sources) and func.overloadpacket is not torch.ops.aten.embedding
        for storage in (StorageWeakRef(y.untyped_storage()) for y in _floats(result)):
            self._sources.pop(storage, None)
            if derived and parameters:
                self._sources[storage] = parameters
        if flops := self._flops_outside_layers(func.overloadpacket, args, kwargs or {}, result):
            counts = self.census.other_weights if parameters else self.census.activations
            counts[self._running[-1] if self._running else ""] += flops
            self.multiplied |= parameters
        return result

    def _sources_of(self, x: Tensor) -> set[Tensor]:
        if isinstance(x, nn.Parameter):
            return {x}
        return self._sources.get(StorageWeakRef(x.untyped_storage()), set())

    def _flops_outside_layers(self, operator: Any, args: Any, kwargs: Any, result: Any) -> int:
        formula = _FORMULAS.get(operator.__name__) or flop_registry.get(operator)
        owners = (self._layers[name] for name in self._running if name in self._layers)
        # A layer's plain children, such as a LoRA adapter's, may multiply as well.
        in_layer = any(layer.library or layer.name == self._running[-1] for layer in owners)
        return 0 if in_layer or not formula else formula(*args, **kwargs, out_val=result)


def _floats(tree: object) -> Iterator[Tensor]:
    tensors = (x for x in tree_leaves(tree) if isinstance(x, Tensor))
    return (x for x in tensors if x.is_floating_point() and x.layout == torch.strided)
