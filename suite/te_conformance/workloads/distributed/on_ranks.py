"""The per-rank functions of the distributed checks."""

from dataclasses import replace

import torch
from torch import Tensor, distributed
from torch.nn.parallel import DistributedDataParallel

from te_conformance.spec import Linear, Precision
from te_conformance.targets.base import Target, TeOptions
from te_conformance.workloads.distributed.ranks import WORLD
from te_conformance.workloads.modules.network import NetworkBuilder, SmallNetwork, Trace
from te_conformance.workloads.modules.problems import Problem

STEPS = 4


def batches(rank: int) -> range:
    """This rank's batch indices. The largest amax moves from rank to rank."""
    return range(rank, WORLD * STEPS, WORLD)


def train(target: Target, rank: int, precision: Precision, seed: int) -> Trace:
    network = SmallNetwork(target, precision, seed)
    for index in batches(rank):
        network.run(index)
    return network.scales()


def gradients(target: Target, rank: int, precision: Precision, seed: int, ddp: bool) -> Trace:
    network = SmallNetwork(target, precision, seed)
    model = DistributedDataParallel(network.model) if ddp else network.model

    def forward(x: Tensor) -> Tensor:
        with target.autocast(precision.recipe):
            return model(x)

    for index in batches(rank):
        network.model.zero_grad()
        network.run(index, forward)
    return network.gradients()


def resume(target: Target, rank: int, precision: Precision, seed: int, interrupt: bool) -> Trace:
    """Data-parallel training; with `interrupt`, all ranks resume from rank 0's checkpoint."""
    new_network = NetworkBuilder(target, precision, seed)
    network = new_network()
    for index in batches(rank)[:2]:
        network.run(index)
        for parameter in network.model.parameters():
            distributed.all_reduce(parameter.grad)
        network.update()
    if interrupt:
        saved = [network.save()]
        distributed.broadcast_object_list(saved)
        network = new_network()
        network.load(saved[0])
    return network.train(batches(rank)[2:])


def sharded_linear(
    target: TeOptions, rank: int, precision: Precision, whole: Problem, mode: str, sequence: bool
) -> Trace:
    """This rank's shards of the results."""
    axes = shard_axes(mode, sequence)

    def shard(name: str, tensor: Tensor) -> Tensor:
        axis = axes[name]
        return tensor if axis is None else tensor.chunk(WORLD, axis)[rank].contiguous()

    assert isinstance(whole.spec, Linear)
    part = replace(whole, x=shard("grad(input)", whole.x), dy=shard("output", whole.dy))
    module = target.build(
        whole.spec,
        {"weight": shard("grad(weight)", whole.weights["weight"])},
        tp_group=distributed.group.WORLD,
        tp_size=WORLD,
        parallel_mode=mode,
        sequence_parallel=sequence,
    )
    return [part.run(target, module, precision.recipe) for _ in range(2)][-1]


def shard_axes(mode: str, sequence: bool) -> dict[str, int | None]:
    """The axis along which each result is split. None: every rank has all of it."""
    outside = 0 if sequence else None
    if mode == "column":
        return {"grad(input)": outside, "grad(weight)": 0, "output": -1}
    return {"grad(input)": -1, "grad(weight)": 1, "output": outside}


def assemble(shards: list[Trace], axes: dict[str, int | None], rank: int) -> Trace:
    return {
        name: shards[rank][name] if axis is None else torch.cat([s[name] for s in shards], axis)
        for name, axis in axes.items()
    }
