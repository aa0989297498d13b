"""Rotary position embeddings: each pair of channels is rotated as a complex number."""

import math

import torch
from torch import Tensor

from te_conformance.spec.attention import Rotation, Table


def angles(table: Table) -> Tensor:
    """The rotation angles, as [position, pair]."""
    pairs = int(table.dim * table.rotary_percent) // 2
    rates = torch.logspace(0, -1, pairs + 1, table.rotary_base, dtype=torch.float64)[:-1]
    positions = torch.arange(table.offset, table.offset + table.length, dtype=torch.float64)
    factor, trained = table.seq_len_interpolation_factor, table.pretrained_max_position_embeddings
    stretch = max(factor, table.length / trained) if factor and trained else 1
    return torch.outer(positions / stretch, rates)


def by_channel(of_pairs: Tensor, interleaved: bool, of_second: Tensor | None = None) -> Tensor:
    """Gives each pair's value to both of its channels, unless the second has its own."""
    both = [of_pairs, of_pairs if of_second is None else of_second]
    return torch.stack(both, -1 if interleaved else -2).flatten(-2)


def as_complex(x: Tensor, pairs: int, interleaved: bool) -> Tensor:
    head = x[..., : 2 * pairs]
    return torch.complex(*((head[..., ::2], head[..., 1::2]) if interleaved else head.chunk(2, -1)))


def rotate(x: Tensor, by: Tensor, interleaved: bool) -> Tensor:
    """`x` is [token, head, channel] and `by` [token, pair]. Further channels stay as they are."""
    pairs = by.shape[-1]
    turned = as_complex(x, pairs, interleaved) * torch.polar(torch.ones_like(by), by)[:, None]
    return torch.cat([by_channel(turned.real, interleaved, turned.imag), x[..., 2 * pairs :]], -1)


def positions(rotation: Rotation) -> Tensor:
    """Each token's row of the table.

    Context parallelism cuts a sequence into two chunks a rank, and deals them from both ends.
    """
    batch, ranks, rank = rotation.batch, rotation.cp_size, rotation.cp_rank
    starts = rotation.start_positions or [0] * len(batch.lengths)
    rows = torch.zeros(math.prod(batch.shape), dtype=torch.long)
    for tokens, length, start in zip(batch.sequences, batch.lengths, starts, strict=True):
        whole = start + torch.arange(length * ranks)
        rows[tokens] = (
            whole.view(2 * ranks, -1)[[rank, -1 - rank]].flatten() if ranks > 1 else whole
        )
    return rows
