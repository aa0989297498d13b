"""Routers, and the ways in which tokens are sent to experts, as plain data."""

from dataclasses import dataclass
from typing import Literal

Way = Literal["mask", "with_probs", "with_padding", "index"]
"""`moe_permute` with either kind of map, or one of its two fusions."""


@dataclass(frozen=True)
class Router:
    experts: int
    topk: int
    function: Literal["softmax", "sigmoid", "sqrtsoftplus"] = "softmax"
    pre_softmax: bool = False
    groups: tuple[int, int] | None = None
    """How many groups of experts there are, and how many of them a token may use."""
    factor: float | None = None

    @property
    def ranks_logits(self) -> bool:
        """Whether the softmax comes after the choice."""
        return self.function == "softmax" and not self.pre_softmax
