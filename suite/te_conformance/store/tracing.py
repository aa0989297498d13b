"""The GEMMs and norms that a model of `transformers` runs, seen in a pass on the meta device."""

import logging
import os
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from importlib import import_module
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

TOKENS = 64
"""Of the pass. A job's own number scales the rows of each GEMM."""
# A pass takes about a second for every 20 layers.
MOST_LAYERS, _COUNTS_LAYERS = 512, re.compile(r"(n|num|decoder)_\w*(layers?|blocks)")
_GEMMS = {"mm": 0, "bmm": 0, "_grouped_mm": 0, "addmm": 1, "baddbmm": 1}
"""The place of the first operand."""
# These would fetch or run code from elsewhere, or replace the layers.
_IGNORED_KEYS = ("auto_map", "quantization_config", "attn_implementation", "experts_implementation")


@dataclass
class Gemm:
    weight: str
    in_features: int
    out_features: int
    experts: int
    """0 for a plain matrix."""
    rows: int
    bias: bool
    input: int
    """Tells GEMMs that read the same tensor."""


@dataclass
class Norm:
    name: str
    kind: str
    width: int
    rows: int
    output: int
    only_gemms_read_it: bool = True


@dataclass
class Trace:
    config: Any
    parameters: int
    output_weight: str
    tokens: int = TOKENS
    gemms: list[Gemm] = field(default_factory=list)
    norms: list[Norm] = field(default_factory=list)


def trace(data: dict[str, Any]) -> Trace:
    """Raises ValueError for a config that gives no model, or one that cannot run without data."""
    with _offline(), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        transformers, family = import_module("transformers"), data["model_type"]
        if family not in transformers.CONFIG_MAPPING:
            raise ValueError(f"transformers {transformers.__version__} does not have it either")
        try:
            config = transformers.CONFIG_MAPPING[family](**_harmless(data)).get_text_config()
            return _run(_model(transformers, config))
        except Exception as error:  # Each architecture has its own ways to fail.
            cause = f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"
            raise ValueError(f"its model does not run on the meta device ({cause})") from error


def _harmless(data: dict[str, Any]) -> dict[str, Any]:
    for key, value in data.items():
        if isinstance(value, int) and value > MOST_LAYERS and _COUNTS_LAYERS.fullmatch(key):
            raise ValueError(f"{key} is over the limit of {MOST_LAYERS}")
    return {
        key: _harmless(value) if isinstance(value, dict) else value
        for key, value in data.items()
        if key not in _IGNORED_KEYS and not key.startswith("_")
    }


@contextmanager
def _offline() -> Iterator[None]:
    """It is also quiet: its advice on faster kernels is not for a pass without data."""
    with mock.patch.dict(os.environ, USE_HUB_KERNELS="NO"):
        hub = import_module("huggingface_hub.constants")
        logging.disable(logging.WARNING)
        try:
            with mock.patch.object(hub, "HF_HUB_OFFLINE", True):
                yield
        finally:
            logging.disable(logging.NOTSET)


def _model(transformers: Any, config: Any) -> Any:
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(
            config, trust_remote_code=False, attn_implementation="eager"
        )
    # Grouped GEMMs, its default for experts, take only BF16.
    return model.to(torch.bfloat16).eval()


def _run(model: Any) -> Trace:
    names = {id(parameter): name for name, parameter in model.named_parameters()}
    output = names[id(model.get_output_embeddings().weight)]
    found = Trace(model.config, sum(p.numel() for p in model.parameters()), output)
    watcher = _Watcher(model, found)
    for name, module in model.named_modules():
        kind = next(
            (k for k in ("RMSNorm", "LayerNorm") if type(module).__name__.endswith(k)), None
        )
        if kind and getattr(module, "weight", None) is not None:
            module.register_forward_hook(lambda *call, n=name, k=kind: watcher.norm(n, k, call[2]))
    with torch.no_grad(), watcher:  # Without a cache, it would look for packed sequences.
        model(torch.zeros(1, TOKENS, dtype=torch.long, device="meta"), use_cache=True)
    return found


class _Watcher(TorchDispatchMode):
    def __init__(self, model: nn.Module, found: Trace) -> None:
        super().__init__()
        self.found, self.alive = found, list[Tensor]()
        self.outputs: dict[int, Norm] = {}
        self.parameters = dict(model.named_parameters())
        self.origins = {self.storage(p): name for name, p in self.parameters.items()}

    def storage(self, x: Tensor) -> int:
        self.alive.append(x)  # Or another tensor could get its number.
        return x.untyped_storage()._cdata

    def norm(self, name: str, kind: str, y: object) -> None:
        if isinstance(y, Tensor):
            norm = Norm(name, kind, y.shape[-1], y.shape[:-1].numel(), self.storage(y))
            self.found.norms.append(self.outputs.setdefault(norm.output, norm))

    def __torch_dispatch__(self, operator: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = operator(*args, **(kwargs or {})), operator.overloadpacket.__name__
        given = [self.storage(x) for x in tree_leaves(args) if torch.is_tensor(x)]
        if name in _GEMMS:
            first = _GEMMS[name]
            self.gemm(args[first], args[first + 1], has_bias=bool(first))
        elif not operator.is_view:
            for storage in self.outputs.keys() & given:
                self.outputs[storage].only_gemms_read_it = False
            if given and self.origins.keys() >= {*given} and isinstance(result, Tensor):
                # Such as a weight in another dtype.
                self.origins[self.storage(result)] = self.origins[given[0]]
        return result

    def gemm(self, x: Tensor, weight: Tensor, has_bias: bool) -> None:
        if self.storage(x) in self.origins:
            x, weight = weight.mT, x.mT
        if (name := self.origins.get(self.storage(weight))) is None:
            return  # Such as attention's.
        own = self.parameters[name]
        experts = len(weight) if weight.dim() == 3 and weight.stride(0) and len(weight) > 1 else 0
        bias = has_bias or f"{name}_bias" in self.parameters
        bias |= own.dim() == 2 and f"{name.removesuffix('weight')}bias" in self.parameters
        sizes = weight.shape[-2], weight.shape[-1], experts, x.shape[:-1].numel()
        self.found.gemms.append(Gemm(name, *sizes, bias, self.storage(x)))
