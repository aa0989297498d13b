"""Each module that can be split over a tensor-parallel group, against the same on one rank."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, distributed

from te_conformance.judge.measure import Measure
from te_conformance.judge.shards import judge_shard
from te_conformance.targets.base import Parts
from te_conformance.workloads.distributed.ranks import WORLD, Ranks
from te_conformance.workloads.grid.blocks import drawn_weight, gaussian
from te_conformance.workloads.grid.model import fill, gradient_of

WIDTH, TOKENS, DTYPE = 256, (64, 2), torch.bfloat16
_SQUARE = {"in_features": WIDTH, "out_features": WIDTH}
_HEADS = {"hidden_size": WIDTH, "num_attention_heads": 4, "num_gqa_groups": 2}
# Alone, the keys' bias would have a gradient of rounding noise.
_ATTENTION = _HEADS | {"attention_dropout": 0.0, "fuse_qkv_params": True}
_INIT: dict[str, dict[str, Any]] = {
    "GroupedLinear": _SQUARE | {"num_gemms": 2, "bias": False},
    "ops.Linear": _SQUARE | {"bias": False},  # By design, each rank adds a bias of its own.
    "MultiheadAttention": _ATTENTION,
    "TransformerLayer": _ATTENTION | {"ffn_hidden_size": WIDTH, "hidden_dropout": 0.0},
}


@dataclass(frozen=True)
class Split:
    module: str
    mode: str
    """`column`, `row`, or `both` for `set_parallel_mode`."""
    sequence: bool = False

    def __str__(self) -> str:
        return f"{self.module}-{self.mode}{'-sequence' * self.sequence}"

    def arguments(self) -> dict[str, Any]:
        mode = {"set_parallel_mode": True} if self.mode == "both" else {"parallel_mode": self.mode}
        size = {} if self.module.startswith("ops.") else {"tp_size": WORLD}
        return (
            {"tp_group": distributed.group.WORLD, "sequence_parallel": self.sequence} | mode | size
        )

    def own(self, name: str, whole: Tensor, rank: int) -> Tensor:
        """A rank's part of the `input` or the `output`."""
        if (name, self.mode) in (("input", "row"), ("output", "column")):
            return whole.chunk(WORLD, -1)[rank]
        return whole.chunk(WORLD)[rank] if self.sequence else whole


def compare(target: Parts, ranks: Ranks, split: Split, seed: int) -> Iterator[Measure]:
    shards, whole = ranks.run(_passes, target.name, split, seed), _passes(target, None, split, seed)
    for rank, own in enumerate(shards):
        for name, wanted in whole.items():
            if name in ("output", "grad(input)"):
                wanted = split.own(name.removeprefix("grad(").rstrip(")"), wanted, rank)
            else:
                wanted = _shard(wanted, own[name].shape, rank)
            yield judge_shard(f"rank {rank}, {name}", own[name], wanted, DTYPE)


def judge_marks(target: Parts, ranks: Ranks, split: Split) -> Iterator[Measure]:
    for rank, own in enumerate(ranks.run(_passes, target.name, split, 0)):
        for name in (name for name in own if name.startswith("marks ")):
            why = "Megatron shards checkpoints, and counts a gradient's norm once, by them"
            yield Measure(f"rank {rank}, wrong {name}", own[name].item(), why, high=0)


def _passes(target: Parts, rank: int | None, split: Split, seed: int) -> dict[str, Tensor]:
    def built(**options: object) -> Any:
        place = {"device": target.device, "params_dtype": DTYPE}
        return target.configure(split.module, _INIT.get(split.module, _SQUARE) | place | options)

    def own(name: str, index: int) -> Tensor:
        whole = gaussian((*TOKENS, WIDTH), seed + index).to(target.device, DTYPE)
        return whole if rank is None else split.own(name, whole, rank).contiguous()

    module = built()
    shapes = {name: p.shape for name, p in _parameters(module).items()}
    module = module if rank is None else built(**split.arguments())
    parameters = _parameters(module)
    for name, parameter in parameters.items():
        whole = drawn_weight(name, tuple(shapes[name]), False, seed)
        fill([parameter], _shard(whole, parameter.shape, rank or 0))
    x, grouped = own("input", 0).requires_grad_(), split.module == "GroupedLinear"
    with target.repeatable({}):
        (y,) = module(x, **{"m_splits": [TOKENS[0]] * 2} if grouped else {})
        y.backward(own("output", 1))
    results = {"output": y.detach(), "grad(input)": gradient_of(x, "the input")}
    results |= {f"grad({name})": gradient_of(p, name) for name, p in parameters.items()}
    if rank is None:
        return results
    # What TE leaves to the trainer: the sums of experts, and those of gradients that it has marked.
    sums = [{"row": "output", "column": "grad(input)"}[split.mode]] if grouped else []
    for name, parameter in parameters.items():
        if split.module.startswith("ops."):  # Operations mark nothing.
            continue
        sums += [f"grad({name})"] * getattr(parameter, "sequence_parallel", False)
        results[f"marks of {name}"] = torch.tensor(not _is_marked(parameter, shapes[name]))
    for name in sums:
        distributed.all_reduce(results[name])
    return results


def _parameters(module: Any) -> Mapping[str, Any]:
    slots = (slot for own in module.slots().values() for slot in own)
    names = {id(parameter): name for name, parameter in module.named_parameters()}
    return {names[id(p)].removeprefix("inner."): p for p in (getattr(*slot) for slot in slots)}


def _axis(whole: torch.Size, part: torch.Size) -> int | None:
    return next((axis for axis, size in enumerate(whole) if size != part[axis]), None)


def _shard(whole: Tensor, shape: torch.Size, rank: int) -> Tensor:
    axis = _axis(whole.shape, shape)
    return whole if axis is None else whole.chunk(WORLD, axis)[rank]


def _is_marked(parameter: Any, whole: torch.Size) -> bool:
    is_split = getattr(parameter, "tensor_model_parallel", False)
    return (parameter.partition_dim if is_split else None) == _axis(whole, parameter.shape)
