"""`parallel_cross_entropy` on seeded logits, alone or with the vocabulary split over ranks."""

import math
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor, distributed

from te_conformance.judge.exactly import equal
from te_conformance.judge.loss import judge_gradient, judge_loss
from te_conformance.judge.measure import Measure
from te_conformance.reference.loss import cross_entropy, wanted_distribution
from te_conformance.targets.base import Parts
from te_conformance.workloads.modules.functions import Tensors, differentiate

IGNORED = -100
Layout = Literal["contiguous", "transposed", "shifted", "trimmed", "spaced"]


@dataclass(frozen=True)
class Loss:
    label: str
    vocabulary: int = 1000
    tokens: tuple[int, int] = (3, 4)
    weights: Literal["mean", "scaled_mean", "equal", "expanded", "mask", "transposed"] = "mask"
    """The incoming gradient. The first two are that of a reduced loss."""
    smoothing: float = 0.0
    ignored: float = 0.0
    """The share of the tokens that have the label `ignore_idx`."""
    ignore_idx: int = IGNORED
    scale: float = 2.0
    offset: float = 0.0
    confidence: float = 0.0
    """Added to the logit of each label."""
    forbidden: tuple[int, int] = (0, 0)
    """The range of the vocabulary whose logits are minus infinity."""
    logits: Layout = "contiguous"
    labels: Layout = "contiguous"
    options: tuple[tuple[str, bool], ...] = ()

    @property
    def mean(self) -> bool:
        return self.weights.endswith("mean")

    @property
    def arguments(self) -> list[str]:
        """The arguments of this case that some releases lack."""
        return ["ignore_idx"] * bool(self.ignored) + list(dict(self.options))

    def __str__(self) -> str:
        return self.label


@dataclass(frozen=True)
class Batch:
    case: Loss
    logits: Tensor
    labels: Tensor
    weights: Tensor


def draw(case: Loss, dtype: torch.dtype, seed: int) -> Batch:
    generator, count = torch.Generator().manual_seed(seed), math.prod(case.tokens)
    logits = torch.randn(count, case.vocabulary, generator=generator) * case.scale + case.offset
    logits[:, slice(*case.forbidden)] = -math.inf
    allowed = logits[0].isfinite().nonzero()[:, 0]
    labels = allowed[torch.randint(len(allowed), (count,), generator=generator)]
    # Both ends of the vocabulary, and of its halves.
    labels[-4:] = allowed[[0, len(allowed) // 2 - 1, len(allowed) // 2, -1]]
    logits[torch.arange(count), labels] += case.confidence
    labels[torch.randperm(count, generator=generator) < case.ignored * count] = case.ignore_idx
    weights = torch.rand(count, generator=generator) + 0.25
    if case.weights in ("mask", "transposed"):
        weights[::5] = 0
    return Batch(
        case,
        logits.to(dtype).unflatten(0, case.tokens),
        labels.view(case.tokens),
        weights.view(case.tokens),
    )


def run(target: Parts, batch: Batch, group: Any = None) -> Tensors:
    case, options = batch.case, dict(batch.case.options)
    function = target.part("parallel_cross_entropy", *case.arguments)
    labels = _laid_out(batch.labels.to(target.device), case.labels)
    # By position, as older releases take no names.
    arguments = [
        case.smoothing,
        case.mean,
        group,
        *[case.ignore_idx] * (case.ignore_idx != IGNORED),
    ]

    def loss(logits: Tensor) -> Tensors:
        result = function(logits, labels, *arguments, **options)
        result, *argmax = result if isinstance(result, tuple) else (result,)
        outputs = {"loss": result.reshape(()) if case.mean else result, "logits": logits}
        return outputs | ({"argmax": argmax[0]} if argmax else {})

    logits = _laid_out(batch.logits.to(target.device, copy=True), case.logits)
    incoming = _incoming(case, batch.weights.to(target.device))
    return differentiate(loss, {"logits": logits}, {"loss": incoming})


def run_on_shard(target: Parts, rank: int, batch: Batch) -> Tensors:
    shard = batch.logits.chunk(distributed.get_world_size(), -1)[rank].contiguous()
    own = Batch(batch.case, shard, batch.labels, batch.weights)
    return run(target, own, distributed.group.WORLD)


def judge(batch: Batch, got: Tensors, rounded_once: bool = False) -> list[Measure]:
    case, logits, options = batch.case, batch.logits, dict(batch.case.options)
    wanted = wanted_distribution(batch.labels, case.vocabulary, case.smoothing, case.ignore_idx)
    incoming, counted = _incoming(case, batch.weights).double(), wanted.any(-1)
    exact = differentiate(
        lambda logits: {"loss": cross_entropy(logits, wanted, case.mean)},
        {"logits": logits.double()},
        {"loss": incoming},
    )
    weights = (incoming * counted / (counted.sum().clamp(min=1) if case.mean else 1))[..., None]
    gradients = got["grad(logits)"], exact["grad(logits)"]
    measures = [
        judge_loss(got["loss"], exact["loss"], logits, case.smoothing),
        judge_gradient(*gradients, logits, wanted, weights, rounded_once),
    ]
    if options.get("overwrite_input") is False:
        measures.append(equal("logits", got["logits"], logits, "they were not to be overwritten"))
    if options.get("return_argmax"):
        measures.append(equal("argmax", got["argmax"], logits.argmax(-1), "the first of equals"))
    return measures


def _incoming(case: Loss, weights: Tensor) -> Tensor:
    last = weights[-1, -1]
    return {
        "mean": torch.ones_like(last),
        "scaled_mean": last * 1024,
        "equal": last.repeat(case.tokens),
        "expanded": weights[0, 0].expand(case.tokens),  # As `loss.sum()` sends it.
        "mask": weights,
        "transposed": _laid_out(weights, "transposed"),
    }[case.weights]


def _laid_out(x: Tensor, layout: Layout) -> Tensor:
    """A view into enough memory that a kernel which mistakes its strides damages nothing else."""
    first, second, width = *x.shape[:2], x.shape[2:].numel()
    strides = {
        "contiguous": (second * width, width, 1),
        "transposed": (width, first * width, 1),
        "shifted": ((second + 1) * width, width, 1),  # x[:, :-1]
        "trimmed": (second * (width + 24), width + 24, 1),  # x[..., :width]
        "spaced": (second * width * 2, width * 2, 2),  # x[..., ::2]
    }[layout]
    if layout == "contiguous":
        return x
    memory = x.new_zeros(first * second * max(strides))
    return memory.as_strided(x.shape, strides[: x.dim()]).copy_(x)
