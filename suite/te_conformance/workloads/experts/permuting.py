"""Sends seeded tokens to their experts and back, with TE's permutations and paddings."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from te_conformance.judge.exactly import all_equal, equal
from te_conformance.judge.experts import judge_merged
from te_conformance.judge.measure import Measure
from te_conformance.reference import experts as reference
from te_conformance.spec import Recipe
from te_conformance.spec.experts import Way
from te_conformance.targets.base import Parts
from te_conformance.workloads.modules.functions import Tensors, differentiate, moved, transposed

MOVED = "these values are only moved"
DEFAULT_MULTIPLE = 16
"""What TE pads to under a recipe with one scale per tensor."""
HUGE_WIDTH = 8192


@dataclass(frozen=True)
class Dispatch:
    label: str
    tokens: int = 9
    experts: int = 4
    topk: int = 2
    width: int = 72
    """Index maps need rows of whole 16 bytes."""
    multiple: int = 16
    """What a fused padding fills each expert's rows up to."""
    unused: tuple[int, ...] = ()
    dropped: bool = False
    """Whether tokens lose experts, as at a capacity limit. The first and the last lose all."""
    strided: bool = False
    frozen: bool = False
    """Whether only the probabilities need a gradient."""

    def __str__(self) -> str:
        return self.label


class Sent(NamedTuple):
    rows: Tensor
    probs: Tensor | None
    unpermute: Callable[[Tensor, Tensor | None], Tensor]
    """Takes the experts' results, and the probabilities to merge them with, if any."""


def send(target: Parts, way: Way, x: Tensor, probs: Tensor, routed: Tensor, multiple: int) -> Sent:
    counts, row_probs, options = routed.sum(0), None, {}
    total = int(counts.sum())
    if way == "index":
        return _send_by_index(target, x, routed, total)
    if way == "mask":
        rows, places = target.part("moe_permute")(x, routed, total)
    elif way == "with_probs":
        rows, row_probs, places = target.part("moe_permute_with_probs")(x, probs, routed, total)
    else:
        permute = target.part("moe_permute_and_pad_with_probs")
        rows, row_probs, places, offsets, _ = permute(x, probs, routed, counts, multiple)
        options = {"pad_offsets": offsets}
    unpermute = target.part("moe_unpermute")
    return Sent(rows, row_probs, lambda y, p: unpermute(y, places, p, x.shape, **options))


def _send_by_index(target: Parts, x: Tensor, routed: Tensor, total: int) -> Sent:
    """An empty slot names an expert past the last, so that it sorts beyond `total`."""
    experts, topk = routed.shape[1], max(routed.sum(1).tolist(), default=1)
    named = torch.arange(experts, device=x.device).where(routed, experts)
    slots = named.sort().values[:, :topk].roll(1, 1)
    rows, places = target.part("moe_permute")(x, slots.int(), total, map_type="index")

    def unpermute(y: Tensor, probs: Tensor | None) -> Tensor:
        assert probs is not None
        merging = F.pad(probs, (0, 1)).gather(1, slots)
        return target.part("moe_unpermute")(y, places, merging, map_type="index")

    return Sent(rows, None, unpermute)


def compare(
    target: Parts, case: Dispatch, way: Way, dtype: torch.dtype, seed: int
) -> list[Measure]:
    """Each direction has inputs of its own, so that no bug can undo itself on the way back."""
    generator = torch.Generator().manual_seed(seed)
    routed, multiple = _routing_map(case, generator), case.multiple if way == "with_padding" else 1
    rows = len(reference.permute(routed, routed, multiple))

    def draw(*shape: int, dtype: torch.dtype = dtype) -> Tensor:
        values = torch.randn(shape, generator=generator).to(dtype)
        return transposed(values) if case.strided else values

    inputs = {"tokens": draw(case.tokens, case.width), "results": draw(rows, case.width)}
    inputs |= {name: draw(*routed.shape, dtype=torch.float32) for name in ("probs", "merging")}
    incoming = {"permuted": draw(rows, case.width), "unpermuted": draw(case.tokens, case.width)}
    if way in ("with_probs", "with_padding"):
        incoming["permuted probs"] = draw(rows, dtype=torch.float32)
    merges, frozen = way != "with_probs", ("tokens", "results") * case.frozen

    def on_te(tokens: Tensor, results: Tensor, probs: Tensor, merging: Tensor) -> Tensors:
        sent = send(target, way, tokens, probs, routed.to(target.device), multiple)
        back = sent.unpermute(results, merging if merges else None)
        row_probs = {} if sent.probs is None else {"permuted probs": sent.probs}
        return {"permuted": sent.rows, "unpermuted": back} | row_probs

    def formula(tokens: Tensor, results: Tensor, probs: Tensor, merging: Tensor) -> Tensors:
        weights = reference.permute_probabilities(merging, routed, multiple)[:, None]
        return {
            "permuted": reference.permute(tokens, routed, multiple),
            "permuted probs": reference.permute_probabilities(probs, routed, multiple),
            "unpermuted": reference.unpermute(results * weights**merges, routed, multiple),
        }

    got = differentiate(on_te, moved(inputs, target.device), incoming, frozen)
    exact = differentiate(formula, moved(inputs, torch.float64), incoming, frozen)
    magnitudes = ({n: t.double().abs() for n, t in given.items()} for given in (inputs, incoming))
    sizes = differentiate(formula, next(magnitudes), next(magnitudes), frozen)
    # An index map's kernels multiply and add in the tokens' own type.
    roundings = case.topk + 1 if way == "index" else 0
    return [
        equal(name, got[name], exact[name], MOVED)
        if name in ("permuted", "permuted probs", "grad(probs)")
        else judge_merged(name, got[name], exact[name], sizes[name], dtype, roundings)
        for name in got
    ]


def compare_quantized(
    target: Parts, case: Dispatch, way: Way, recipe: Recipe, seed: int
) -> list[Measure]:
    """Tokens on their way to the experts, and gradients on theirs, take their scales along."""
    generator = torch.Generator().manual_seed(seed)
    routed, multiple = _routing_map(case, generator), case.multiple if way == "with_padding" else 1
    magnitudes = torch.randn(case.tokens, case.width // 32, 1, generator=generator).exp()
    x = (torch.randn(*magnitudes.shape[:2], 32, generator=generator) * magnitudes).flatten(1)
    cast = target.quantized(x.to(target.device, torch.bfloat16), recipe)
    on_device = routed.to(target.device)
    sent = send(target, way, cast, on_device.float(), on_device, multiple)
    results = torch.zeros(sent.rows.shape, dtype=cast.dtype, device=target.device).requires_grad_()
    (gradient,) = torch.autograd.grad(sent.unpermute(results, None), results, cast)
    wanted = reference.permute(cast.dequantize().cpu(), routed, multiple)
    return [
        equal("permuted", sent.rows.dequantize(), wanted, MOVED),
        equal("grad(results)", gradient.dequantize(), wanted, MOVED),
    ]


def compare_sorted_chunks(
    target: Parts, sizes: Sequence[int], width: int, with_probs: bool, dtype: torch.dtype, seed: int
) -> list[Measure]:
    generator = torch.Generator().manual_seed(seed)
    order = torch.randperm(len(sizes), generator=generator)
    rows = torch.randn(2, width, sum(sizes), generator=generator).to(dtype).mT
    probs = torch.randn(2, sum(sizes), generator=generator)
    inputs, incoming = (
        {"rows": rows[i]} | ({"probs": probs[i]} if with_probs else {}) for i in range(2)
    )
    sort = target.part("moe_sort_chunks_by_index" + "_with_probs" * with_probs)

    def on_te(**given: Tensor) -> Tensors:
        chunks = torch.tensor(sizes, device=target.device), order.to(target.device)
        outputs = sort(*given.values(), *chunks)
        return dict(zip(given, outputs if with_probs else [outputs], strict=True))

    def formula(**given: Tensor) -> Tensors:
        return {name: torch.cat([x.split(sizes)[i] for i in order]) for name, x in given.items()}

    got = differentiate(on_te, moved(inputs, target.device), incoming)
    return all_equal(got, differentiate(formula, inputs, incoming), MOVED)


def compare_padding(
    target: Parts, sizes: list[int], width: int, multiple: int, dtype: torch.dtype, seed: int
) -> list[Measure]:
    options = {} if multiple == DEFAULT_MULTIPLE else {"align_size": multiple}
    pad, unpad = (
        target.part(name, *options)(len(sizes), **options)
        for name in ("Fp8Padding", "Fp8Unpadding")
    )
    generator = torch.Generator().manual_seed(seed)
    grown = [size + -size % multiple for size in sizes]
    short, long = (torch.randn(2, sum(n), width, generator=generator) for n in (sizes, grown))
    inputs = moved({"short": short[0], "long": long[0]}, dtype)
    incoming = moved({"padded": transposed(long[1]), "unpadded": transposed(short[1])}, dtype)

    def on_te(short: Tensor, long: Tensor) -> Tensors:
        padded, counts = pad(short, sizes)
        return {"padded": padded, "sizes": torch.tensor(counts), "unpadded": unpad(long, sizes)}

    def formula(short: Tensor, long: Tensor) -> Tensors:
        return {
            "padded": torch.cat([reference.padded(rows, multiple) for rows in short.split(sizes)]),
            "sizes": torch.tensor(grown),
            "unpadded": torch.cat([r[:n] for r, n in zip(long.split(grown), sizes, strict=True)]),
        }

    got = differentiate(on_te, moved(inputs, target.device), incoming)
    return all_equal(got, differentiate(formula, inputs, incoming), MOVED)


def compare_last_rows(target: Parts, way: Way | Literal["padding"], rows: int) -> list[Measure]:
    """All tokens go to one expert. Only the last rows leave the device."""
    x = torch.ones(rows, HUGE_WIDTH, dtype=torch.bfloat16, device=target.device)
    x[-2:] = last = torch.randn(2, HUGE_WIDTH).to(x)
    if way == "padding":
        there = target.part("Fp8Padding")(1)(x, [rows])[0]
        back = target.part("Fp8Unpadding")(1)(there, [rows])
        there = there[:rows]
    else:
        probs = torch.eye(1, 2, device=x.device).repeat(rows, 1)
        there, _, unpermute = send(target, way, x, probs, probs > 0, 1)
        back = unpermute(there, probs)
    why = "an offset kept in 32 bits wraps past 2^31 elements"
    return [equal("sent", there[-2:], last, why), equal("returned", back[-2:], last, why)]


def _routing_map(case: Dispatch, generator: torch.Generator) -> Tensor:
    """Earlier experts get more tokens."""
    liking = torch.rand(case.tokens, case.experts, generator=generator)
    liking += torch.linspace(0.5, 0, case.experts)
    liking[:, case.unused] = -1
    routed = torch.zeros_like(liking, dtype=torch.bool).scatter(1, liking.topk(case.topk)[1], True)
    if case.dropped:
        routed[2:] &= torch.rand(case.tokens - 2, case.experts, generator=generator) < 0.7
        routed[[0, -1]] = False
    return transposed(routed) if case.strided else routed
