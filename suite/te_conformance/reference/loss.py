"""The reference for cross entropy, with label smoothing and ignored tokens."""

import torch
from torch import Tensor


def wanted_distribution(labels: Tensor, vocabulary: int, smoothing: float, ignored: int) -> Tensor:
    """The target distribution of each token. It is all zeros for an ignored token."""
    right = (labels[..., None] == torch.arange(vocabulary)).double()
    return (right * (1 - smoothing) + smoothing / vocabulary) * (labels != ignored)[..., None]


def cross_entropy(logits: Tensor, wanted: Tensor, mean: bool) -> Tensor:
    """The mean is over the tokens that are not ignored, and zero if there is none."""
    losses = -(wanted * logits.log_softmax(-1).where(wanted > 0, 0)).sum(-1)
    return losses.sum() / max(int(wanted.any(-1).sum()), 1) if mean else losses
