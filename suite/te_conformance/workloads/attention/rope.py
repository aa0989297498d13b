"""Runs TE's rotary position embeddings and compares them with the reference."""

from dataclasses import asdict
from itertools import accumulate

import torch
from torch import Tensor

from te_conformance.judge.exactly import equal
from te_conformance.judge.measure import Measure
from te_conformance.judge.rope import judge_rotated
from te_conformance.reference import rope
from te_conformance.spec.attention import Rotation, Table
from te_conformance.targets.base import Parts


def table_of(target: Parts, table: Table) -> Tensor:
    plain = asdict(Table(table.length, table.offset))
    options = {name: value for name, value in asdict(table).items() if value != plain[name]}
    embedding = target.part("RotaryPositionEmbedding", *options)(**{"dim": table.dim} | options)
    embedding(table.length // 2, 1)  # Nothing of an earlier call may stay.
    return embedding(table.length, table.offset)


def compare(
    target: Parts, rotation: Rotation, fused: bool, dtype: torch.dtype, seed: int
) -> list[Measure]:
    options, interleaved = _options(target, rotation), rotation.table.interleaved
    apply = target.part("apply_rotary_pos_emb", *options)
    freqs, by = _angles(target, rotation)
    x, dy = _draw(rotation, rotation.heads, dtype, seed)
    given = _viewed(x.to(target.device, copy=True), rotation).requires_grad_()
    y = apply(given, freqs, fused=fused, **options)
    (dx,) = torch.autograd.grad(y, given, _viewed(dy.to(target.device), rotation))
    return [
        judge_rotated("output", y.flatten(0, -3), x.flatten(0, -3), by, interleaved),
        judge_rotated("grad(input)", dx.flatten(0, -3), dy.flatten(0, -3), -by, interleaved),
        equal("input", given, x, "the call leaves its input as it was"),
    ]


def compare_fused_qkv(
    target: Parts, rotation: Rotation, dtype: torch.dtype, seed: int
) -> list[Measure]:
    """Each of `rotation.heads` groups holds two queries, a key and a value. Keys turn further."""
    apply, options = target.part("apply_fused_qkv_rotary_pos_emb"), _options(target, rotation)
    (freqs, by), dim = _angles(target, rotation), rotation.table.dim
    x, dy = _draw(rotation, 4 * rotation.heads, dtype, seed)

    def parts(qkv: Tensor) -> list[Tensor]:
        return [t.flatten(-3, -2) for t in qkv.unflatten(-2, (-1, 4)).split([2, 1, 1], -2)]

    given = x.to(target.device).detach().requires_grad_()
    groups = given.view(*rotation.batch.shape, rotation.heads, -1)
    outputs = apply(groups, freqs, 2 * freqs, [2 * dim, dim, dim], **options)
    (dx,) = torch.autograd.grad(outputs, given, parts(dy.to(target.device)))
    return [
        judge_rotated(
            label.format(name),
            got.flatten(0, -3),
            source.flatten(0, -3),
            by * turns * direction,
            rotation.table.interleaved,
        )
        for label, results, sources, direction in (
            ("{}", outputs, parts(x), 1),
            ("grad({})", parts(dx), parts(dy), -1),
        )
        for name, turns, got, source in zip(
            ("query", "key", "value"), (1, 2, 0), results, sources, strict=True
        )
    ]


def cumulative(lengths: list[int] | tuple[int, ...], device: torch.device) -> Tensor:
    """TE's `cu_seqlens`."""
    return torch.tensor([*accumulate(lengths, initial=0)], dtype=torch.int32, device=device)


def _angles(target: Parts, rotation: Rotation) -> tuple[Tensor, Tensor]:
    """An FP32 table for TE, and the angles that it gives to each token."""
    rounded = rope.angles(rotation.table).float()
    freqs = rope.by_channel(rounded, rotation.table.interleaved)[:, None, None]
    return freqs.to(target.device), rounded[rope.positions(rotation)].double()


def _options(target: Parts, rotation: Rotation) -> dict[str, object]:
    batch, device = rotation.batch, target.device
    options: dict[str, object] = {"tensor_format": batch.layout}
    if batch.layout == "thd":
        options["cu_seqlens"] = cumulative([n * rotation.cp_size for n in batch.lengths], device)
    if rotation.cp_size > 1:
        options |= {"cp_size": rotation.cp_size, "cp_rank": rotation.cp_rank}
    if rotation.table.interleaved:
        options["interleaved"] = True
    if starts := rotation.start_positions:
        options["start_positions"] = torch.tensor(starts, dtype=torch.int32, device=device)
    return options


def _draw(rotation: Rotation, heads: int, dtype: torch.dtype, seed: int) -> tuple[Tensor, ...]:
    """An input and an incoming gradient."""
    shape = (2, *rotation.batch.shape, heads, rotation.table.dim)
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(dtype).unbind()


def _viewed(x: Tensor, rotation: Rotation) -> Tensor:
    match rotation.view:
        case "transposed":
            return x.transpose(0, -1).contiguous().transpose(0, -1)
        case "sliced":
            return torch.cat([-x, x, -x], -1).chunk(3, -1)[1]
    return x
