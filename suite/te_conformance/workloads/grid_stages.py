"""What trainers put around a module of the grid: routing to experts, the loss and the update."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from te_conformance.targets.base import Parts, Slots


class Stage(nn.Module):
    def __init__(self, target: Parts, inner: Any) -> None:
        super().__init__()
        self.part, self.inner = lambda *names: target.part(*names), inner

    def slots(self) -> Slots:
        return self.inner.slots()

    def backward_dw(self) -> None:
        self.inner.backward_dw()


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


STAGES = {"moe_permute": Routed, "parallel_cross_entropy": WithLoss}


def write_with_adam(target: Parts, parameter: Tensor, values: Tensor) -> None:
    """A step at a learning rate of zero, which only copies the master weights out."""
    adam = target.part("FusedAdam")([parameter], 0, master_weights=True, use_decoupled_grad=True)
    vars(parameter)["decoupled_grad"] = torch.ones_like(values)
    adam.step()
    adam.set_scaled_state(parameter, "master_param", values)
    adam.step()


def _repeated(pattern: Sequence[Any], tokens: Tensor) -> Tensor:
    rows = [pattern[index % len(pattern)] for index in range(len(tokens))]
    return torch.tensor(rows, device=tokens.device)
