"""Shards one of TE's modules with torch's FSDP2."""

from collections.abc import Mapping
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, distributed, nn

from te_conformance.spec import Recipe
from te_conformance.spec.layers import layer_of
from te_conformance.targets.base import Missing, Parts, dtype_of
from te_conformance.workloads.distributed.sharding import Shardable

# FSDP and DTensor are imported where they are used: that takes a second, and every run loads this.


def sharded(module: nn.Module, reshard: bool) -> nn.Module:
    """Shards a module that holds its whole weights."""
    require_hooks(module)
    return fully_sharded(module, next(module.parameters()).device, reshard)


def deferred(
    target: Parts,
    spec: Shardable,
    shards: Mapping[str, Tensor],
    stored_as: Recipe | None,
    reshard: bool,
) -> nn.Module:
    """Builds on the meta device, shards, and only then makes and loads the parameters."""
    layer = layer_of(spec)
    with target.storing(stored_as):
        make = partial(target.part(layer.kind), **layer.init, params_dtype=dtype_of(shards))
        require_hooks(make(device=target.device))
        module = make(device="meta")
    fully_sharded(module, target.device, reshard).reset_parameters()
    with torch.no_grad():
        for name, parameter in module.named_parameters():
            parameter.copy_(like(parameter, shards[name]))
    return module


def like(parameter: Any, shard: Tensor) -> Tensor:
    return type(parameter).from_local(shard, parameter.device_mesh, parameter.placements)


def fully_sharded(module: nn.Module, device: torch.device, reshard: bool) -> Any:
    from torch.distributed.fsdp import fully_shard

    return fully_shard(module, mesh=_mesh(device.type), reshard_after_forward=reshard)


@cache
def _mesh(device_type: str) -> Any:
    from torch.distributed.device_mesh import DeviceMesh

    assert distributed.group.WORLD is not None
    return DeviceMesh.from_group(distributed.group.WORLD, device_type)


def require_hooks(module: nn.Module) -> None:
    for kind in {type(p) for p in module.parameters()} - {nn.Parameter}:
        if not hasattr(kind, "fsdp_pre_all_gather"):
            raise Missing(f"{kind.__name__}.fsdp_pre_all_gather")
