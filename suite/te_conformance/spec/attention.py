"""Calls of DotProductAttention and of rotary position embeddings, as plain data."""

from dataclasses import dataclass
from itertools import accumulate
from typing import Literal

Layout = Literal["sbhd", "bshd", "thd"]


@dataclass(frozen=True)
class Batch:
    """Where the tokens of each sequence lie in a tensor."""

    layout: Layout
    lengths: tuple[int, ...]
    multiple: int = 1
    """Each packed sequence is padded to a multiple of this."""

    @property
    def padded_lengths(self) -> list[int]:
        if self.layout == "thd":
            return [length + -length % self.multiple for length in self.lengths]
        return [max(self.lengths)] * len(self.lengths)

    @property
    def shape(self) -> tuple[int, ...]:
        count, longest = len(self.lengths), max(self.lengths)
        if self.layout == "thd":
            return (sum(self.padded_lengths),)
        return (longest, count) if self.layout == "sbhd" else (count, longest)

    @property
    def sequences(self) -> list[slice]:
        """Each sequence's tokens, once the axes of `shape` are flattened."""
        if self.layout == "sbhd":
            count = len(self.lengths)
            return [slice(i, length * count, count) for i, length in enumerate(self.lengths)]
        starts = accumulate(self.padded_lengths[:-1], initial=0)
        return [slice(start, start + n) for start, n in zip(starts, self.lengths, strict=True)]


@dataclass(frozen=True)
class Core:
    """What is fixed when a DotProductAttention is built."""

    heads: int = 4
    kv_heads: int = 2
    channels: int = 64
    value_channels: int = 64
    softmax_scale: float | None = None
    softmax_type: Literal["vanilla", "off-by-one"] = "vanilla"
    softcap: float = 0.0
    attention_dropout: float = 0.0


@dataclass(frozen=True)
class Call:
    queries: Batch
    mask: str
    """TE's `attn_mask_type`."""
    key_lengths: tuple[int, ...] | None = None
    """For cross-attention."""
    window: tuple[int, int] | None = None
    """How many earlier and later keys a query sees."""
    alibi: bool = False
    views: Literal["3hd", "h3d", "2hd", "h2d"] | None = None
    """How the last three, or two, of query, key and value share one tensor."""
    gives_max_seqlen: bool = True

    @property
    def keys(self) -> Batch:
        queries = self.queries
        return Batch(queries.layout, self.key_lengths or queries.lengths, queries.multiple)


@dataclass(frozen=True)
class Table:
    """A RotaryPositionEmbedding, and the positions that it is asked for."""

    length: int
    offset: int = 0
    dim: int = 64
    rotary_base: float = 10000.0
    rotary_percent: float = 1.0
    seq_len_interpolation_factor: int | None = None
    pretrained_max_position_embeddings: int | None = None
    interleaved: bool = False


@dataclass(frozen=True)
class Rotation:
    """A call of `apply_rotary_pos_emb`."""

    batch: Batch
    table: Table
    heads: int = 3
    start_positions: tuple[int, ...] | None = None
    cp_size: int = 1
    cp_rank: int = 0
    view: Literal["transposed", "sliced"] | None = None
    """How the input and the incoming gradient differ from contiguous tensors."""
