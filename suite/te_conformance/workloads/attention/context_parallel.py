"""Attention with each sequence split over the ranks, put together again for the reference."""

from dataclasses import replace

import torch
from torch import Tensor, distributed

from te_conformance.judge.measure import Measure
from te_conformance.spec import Precision
from te_conformance.spec.attention import Batch, Call, Core
from te_conformance.targets.base import Parts
from te_conformance.workloads.attention.dot_product import AttentionPass, build, lengths_of
from te_conformance.workloads.attention.rope import cumulative
from te_conformance.workloads.distributed.ranks import WORLD, Ranks

CHUNKS = 2 * WORLD
"""A rank has one early and one late chunk of each sequence, so that causal work is even."""


def compare(
    target: Parts,
    ranks: Ranks,
    step: tuple[Core, Call, Precision, int],
    backend: str,
    exchange: str,
) -> list[Measure]:
    whole, batch = AttentionPass.draw(*step), step[1].queries
    shards = ranks.run(_attend, target.name, step, backend, exchange)
    order = torch.cat([_own_positions(batch, rank) for rank in range(WORLD)]).argsort()
    measures = []
    for layout in ("dense", "strided"):
        joined = {
            name: torch.cat([s[f"{layout} {name}"] for s in shards], _axis(batch))
            for name in ("output", *(f"grad({name})" for name in whole.inputs))
        }
        got = {name: t.index_select(_axis(batch), order) for name, t in joined.items()}
        judged = whole.judge(whole.without_padding(got))
        measures += [replace(m, subject=f"{layout} gradient: {m.subject}") for m in judged]
    return measures


def _attend(
    target: Parts, rank: int, step: tuple[Core, Call, Precision, int], backend: str, exchange: str
) -> dict[str, Tensor]:
    core, call, *_ = step
    whole, batch, device = AttentionPass.draw(*step), call.queries, target.device
    options = lengths_of(call, device)
    if batch.layout == "thd":
        bounds = cumulative(batch.padded_lengths, device)
        options |= {"cu_seqlens_q_padded": bounds, "cu_seqlens_kv_padded": bounds}

    def own(x: Tensor) -> Tensor:
        x = x.unflatten(0, batch.shape).index_select(_axis(batch), _own_positions(batch, rank))
        return x.to(device)

    results = {}
    # TE would compile its merging of partial results again for each case's shapes.
    with target.attention_backend(backend), torch.compiler.set_stance("force_eager"):
        module = build(target, core, call, **_group(target, exchange))
        # A trainer that transposes the output hands back a gradient with its strides swapped.
        dense = own(whole.dy).flatten(-2)
        for layout, dy in {"dense": dense, "strided": _swapped(dense)}.items():
            leaves = {name: own(x).requires_grad_() for name, x in whole.inputs.items()}
            y = module(*leaves.values(), **options)
            y.backward(dy)
            results[f"{layout} output"] = y
            results |= {f"{layout} grad({name})": leaf.grad for name, leaf in leaves.items()}
    return results


def _group(target: Parts, exchange: str) -> dict[str, object]:
    group: object = distributed.group.WORLD
    if exchange == "a2a+p2p":  # Of two levels, two ranks fill only one.
        group = [group, distributed.new_subgroups(1)[0]]
    return {
        "cp_group": group,
        "cp_global_ranks": list(range(WORLD)),
        "cp_stream": torch.get_device_module(target.device).Stream(),
        "cp_comm_type": exchange,
    }


def _swapped(x: Tensor) -> Tensor:
    return x.transpose(0, 1).contiguous().transpose(0, 1)


def _axis(batch: Batch) -> int:
    return int(batch.layout == "bshd")


def _own_positions(batch: Batch, rank: int) -> Tensor:
    lengths = batch.padded_lengths if batch.layout == "thd" else batch.padded_lengths[:1]
    sequences = torch.arange(sum(lengths)).split(lengths)
    return torch.cat([own.view(CHUNKS, -1)[[rank, -1 - rank]].flatten() for own in sequences])
