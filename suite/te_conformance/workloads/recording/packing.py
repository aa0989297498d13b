"""Nested tensors as bytes, without pickle, at a size that does not grow with a layer's."""

import json
import math
from collections.abc import Mapping
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

SIDE = 256
"""A matrix of up to SIDE² elements is stored whole."""
# A prime, so that the rows and columns of a repeated matrix all differ.
PERIOD = 65521
_LAYOUT = "layout"


def is_large(shape: tuple[int, ...]) -> bool:
    return len(shape) > 1 and math.prod(shape) > SIDE**2


def repeated(values: Tensor, shape: tuple[int, ...]) -> Tensor:
    """The first of `values`, as often as it takes to fill `shape`."""
    size = math.prod(shape)
    if values.numel() == size and not is_large(shape):
        return values.reshape(shape)
    period = values.flatten()[:PERIOD]
    return period.repeat(math.ceil(size / len(period)))[:size].view(shape)


def sample(x: Tensor) -> Tensor:
    """Of a large matrix, SIDE rows and columns from all over it."""
    for dim in range(x.dim() * is_large(x.shape)):
        places = torch.linspace(0, x.shape[dim] - 1, min(x.shape[dim], SIDE), dtype=torch.float64)
        x = x.index_select(dim, places.long().to(x.device))
    return x.detach().to("cpu", copy=True)


def pack(tree: Any) -> bytes:
    """Large matrices must be `repeated` ones."""
    tensors: dict[str, Tensor] = {}

    def encode(node: Any) -> Any:
        if isinstance(node, Tensor):
            key, length = str(len(tensors)), PERIOD if is_large(node.shape) else None
            tensors[key] = node.detach().flatten()[:length].to("cpu", copy=True)
            return {"tensor": key, "shape": list(node.shape)}
        if isinstance(node, Mapping):
            return {"dict": [[key, encode(value)] for key, value in node.items()]}
        if isinstance(node, list | tuple):
            return {"list" if isinstance(node, list) else "tuple": list(map(encode, node))}
        return node

    layout = bytearray(json.dumps(encode(tree)).encode())
    return safetensors.torch.save(tensors | {_LAYOUT: torch.frombuffer(layout, dtype=torch.uint8)})


def unpack(content: bytes, most_elements: int) -> Any:
    tensors = safetensors.torch.load(content)

    def decode(node: Any) -> Any:
        match node:
            case {"tensor": key, "shape": shape}:
                if math.prod(shape) > most_elements:
                    raise ValueError(f"a tensor of shape {shape} is too large")
                return repeated(tensors[key], tuple(shape))
            case {"dict": items}:
                return {key: decode(value) for key, value in items}
            case {"list": items}:
                return list(map(decode, items))
            case {"tuple": items}:
                return tuple(map(decode, items))
        return node

    return decode(json.loads(bytes(tensors[_LAYOUT].tolist())))
