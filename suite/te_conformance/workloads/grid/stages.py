"""What trainers put around a module of the grid: packing, routing and the loss."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from te_conformance.targets.base import Parts, Slots


class Stage(nn.Module):
    def __init__(self, target: Parts, inner: Any) -> None:
        super().__init__()
        self.inner = inner
        # `deepcopy` passes functions on, and would copy the target of a bound method.
        self.part = lambda name: target.part(name)
        self.backend = lambda name: target.attention_backend(name)

    def slots(self) -> Slots:
        return self.inner.slots()

    def backward_dw(self) -> None:
        self.inner.backward_dw()


class Packed(Stage):
    """Puts the batch's sequences end to end."""

    def forward(self, x: Tensor, **arguments: Any) -> list[Tensor]:
        length, batch, _ = x.shape
        ends = torch.arange(batch + 1, dtype=torch.int32, device=x.device) * length
        arguments |= dict.fromkeys(["cu_seqlens_q", "cu_seqlens_kv"], ends)
        arguments |= dict.fromkeys(["max_seqlen_q", "max_seqlen_kv"], length)
        with self.backend("unfused"):
            (y,) = self.inner(
                x.transpose(0, 1).flatten(0, 1), attn_mask_type="padding_causal", **arguments
            )
        return [y.view(batch, length, -1).transpose(0, 1)]


class Routed(Stage):
    """Sorts and pads the tokens for the experts, and adds up their outputs, weighed by `gates`."""

    def forward(self, x: Tensor, gates: Any, m_splits: list[int], **flag: bool) -> list[Tensor]:
        tokens, experts = x.flatten(0, -2), len(m_splits)
        gates = _repeated(gates, tokens)
        counts = gates.bool().sum(0).tolist()
        rows, places = self.part("moe_permute")(tokens, gates.bool(), sum(counts))
        rows, padded = self.part("Fp8Padding")(experts)(rows, counts)
        (rows,) = self.inner(rows, m_splits=padded, **flag)
        rows = self.part("Fp8Unpadding")(experts)(rows, counts)
        y = self.part("moe_unpermute")(rows, places, gates, (len(tokens), rows.shape[-1]))
        return [y.view(*x.shape[:-1], y.shape[-1])]


class WithLoss(Stage):
    """Takes the outputs for logits, and adds each token's loss to them."""

    def forward(
        self, x: Tensor, labels: Sequence[int], label_smoothing: float, **arguments: Any
    ) -> list[Tensor]:
        (y,) = self.inner(x, **arguments)
        logits = y.flatten(0, -2)[None].clone()  # TE may overwrite them with their gradient.
        wanted = _repeated(labels, logits[0])[None]
        losses = self.part("parallel_cross_entropy")(logits, wanted, label_smoothing)
        return [(y + losses.view(*y.shape[:-1], 1) / y.shape[-1] ** 0.5).to(y.dtype)]


STAGES = {"qkv_format:thd": Packed, "moe_permute": Routed, "parallel_cross_entropy": WithLoss}


def _repeated(pattern: Sequence[Any], tokens: Tensor) -> Tensor:
    rows = [pattern[index % len(pattern)] for index in range(len(tokens))]
    return torch.tensor(rows, device=tokens.device)
