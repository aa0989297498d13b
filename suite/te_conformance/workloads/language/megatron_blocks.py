"""A Llama-style block and a mixture-of-experts block, built from TE's parts as Megatron does.

Both map [sequence, batch, hidden] to the same shape, and have neither biases nor dropout.
"""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from te_conformance.spec import NORM_EPS
from te_conformance.targets.base import Parts

ROTARY_BASE = 10000
ROUTER_SCALE = 2.5  # DeepSeek-V3's.


@dataclass(frozen=True)
class Heads:
    queries: int
    groups: int
    """The number of key and value heads."""
    key_channels: int
    value_channels: int
    rotary_channels: int
    """RoPE turns this many channels at the start of each query and key."""

    @property
    def group(self) -> list[int]:
        """The fused projection gives each group's queries, key and value in turn."""
        keys = self.key_channels
        return [self.queries // self.groups * keys, keys, self.value_channels]


@dataclass(frozen=True)
class Llama:
    width: int
    ffn: int
    heads: Heads


@dataclass(frozen=True)
class Moe:
    width: int
    ffn: int
    """Of one expert."""
    heads: Heads
    experts: int
    top_k: int
    fused_permutation: bool = True
    """Whether TE's Triton kernels sort the tokens, or PyTorch does. Megatron offers both."""


class LlamaBlock(nn.Module):
    """`linear` goes to the constructor of each of TE's linears. The norms are zero-centred."""

    def __init__(
        self, target: Parts, sizes: Llama, dtype: torch.dtype, device: torch.device, **linear: Any
    ) -> None:
        super().__init__()
        linear |= {"bias": False, "params_dtype": dtype, "device": device}
        norm = {"normalization": "RMSNorm", "eps": NORM_EPS, "zero_centered_gamma": True}
        self.attention = SelfAttention(target, sizes.width, sizes.heads, norm, linear)
        self.fc1 = target.part("LayerNormLinear")(sizes.width, 2 * sizes.ffn, **norm, **linear)
        self.fc2 = target.part("Linear")(sizes.ffn, sizes.width, **linear)

    def forward(self, x: Tensor, is_first_microbatch: bool | None = None) -> Tensor:
        first = {"is_first_microbatch": is_first_microbatch}
        x = x + self.attention(x, **first)
        return x + self.fc2(swiglu(self.fc1(x, **first)), **first)


class MoeBlock(nn.Module):
    """Each token goes to the experts with its highest sigmoid scores, as in DeepSeek-V3.

    Those scores, scaled to add up to `ROUTER_SCALE`, weigh each expert's activations. `linear` goes
    to the constructor of each of TE's linears. The norms are not zero-centred.
    """

    def __init__(
        self, target: Parts, sizes: Moe, dtype: torch.dtype, device: torch.device, **linear: Any
    ) -> None:
        super().__init__()
        self.top_k, experts, width = sizes.top_k, sizes.experts, sizes.width
        self.choose = target.part("fused_topk_with_score_function")
        fused = sizes.fused_permutation
        self.permute = target.part("moe_permute_with_probs") if fused else _permute
        self.unpermute = target.part("moe_unpermute") if fused else _unpermute
        linear |= {"bias": False, "params_dtype": dtype, "device": device}
        norm = {"normalization": "RMSNorm", "eps": NORM_EPS}
        self.attention = SelfAttention(target, width, sizes.heads, norm, linear)
        self.norm = target.part("RMSNorm")(width, eps=NORM_EPS, dtype=dtype, device=device)
        router = torch.randn(experts, width, dtype=dtype, device=device)
        self.router = nn.Parameter(router * width**-0.5)
        self.pad = target.part("Fp8Padding")(experts)
        self.unpad = target.part("Fp8Unpadding")(experts)
        self.fc1 = target.part("GroupedLinear")(experts, width, 2 * sizes.ffn, **linear)
        self.fc2 = target.part("GroupedLinear")(experts, sizes.ffn, width, **linear)

    def forward(self, x: Tensor, is_first_microbatch: bool | None = None) -> Tensor:
        first = {"is_first_microbatch": is_first_microbatch}
        x = x + self.attention(x, **first)
        tokens = self.norm(x).flatten(0, 1)
        probs, chosen = self.route(tokens)
        counts = chosen.sum(0).tolist()
        rows, probs, places = self.permute(tokens, probs, chosen, num_out_tokens=sum(counts))
        rows, padded = self.pad(rows, counts)
        probs, _ = self.pad(probs.unsqueeze(-1), counts)
        hidden = (swiglu(self.fc1(rows, padded, **first)) * probs).to(rows.dtype)
        rows = self.unpad(self.fc2(hidden, padded, **first), counts)
        return x + self.unpermute(rows, places, restore_shape=tokens.shape).view_as(x)

    def route(self, tokens: Tensor) -> tuple[Tensor, Tensor]:
        """Each token's FP32 weight for every expert, and the mask of the chosen ones."""
        return self.choose(
            logits=F.linear(tokens.float(), self.router.float()),
            topk=self.top_k,
            use_pre_softmax=False,
            num_groups=None,
            group_topk=None,
            scaling_factor=ROUTER_SCALE,
            score_function="sigmoid",
            expert_bias=None,
        )


class SelfAttention(nn.Module):
    def __init__(
        self, target: Parts, width: int, heads: Heads, norm: dict[str, Any], linear: dict[str, Any]
    ) -> None:
        super().__init__()
        self.heads, self.rotate = heads, target.part("apply_rotary_pos_emb")
        table = target.part("RotaryPositionEmbedding")
        self.angles = table(heads.rotary_channels, rotary_base=ROTARY_BASE)
        fused = heads.groups * sum(heads.group)
        self.qkv = target.part("LayerNormLinear")(width, fused, **norm, **linear)
        self.core = core_attention(target, heads)
        self.proj = target.part("Linear")(heads.queries * heads.value_channels, width, **linear)

    def forward(self, x: Tensor, is_first_microbatch: bool | None = None) -> Tensor:
        heads, angles = self.heads, self.angles(len(x))
        groups = self.qkv(x, is_first_microbatch=is_first_microbatch)
        query, key, value = groups.unflatten(-1, (heads.groups, -1)).split(heads.group, -1)
        query = query.reshape(*x.shape[:2], heads.queries, heads.key_channels)
        query, key = (self.rotate(t, angles, fused=True) for t in (query, key))
        return self.proj(self.core(query, key, value), is_first_microbatch=is_first_microbatch)


def core_attention(target: Parts, heads: Heads) -> nn.Module:
    """Causal, over [sequence, batch, head, channel]."""
    channels = (heads.key_channels, heads.value_channels)
    return target.part("DotProductAttention")(heads.queries, channels, num_gqa_groups=heads.groups)


def swiglu(x: Tensor) -> Tensor:
    """Megatron has its own, and does not use TE's."""
    gate, value = x.chunk(2, -1)
    return F.silu(gate) * value


def _permute(
    tokens: Tensor, probs: Tensor, chosen: Tensor, num_out_tokens: int
) -> tuple[Tensor, Tensor, Tensor]:
    experts, places = chosen.T.nonzero(as_tuple=True)
    return tokens.index_select(0, places), probs[places, experts], places


def _unpermute(rows: Tensor, places: Tensor, restore_shape: torch.Size) -> Tensor:
    return rows.new_zeros(restore_shape).index_add(0, places, rows)
