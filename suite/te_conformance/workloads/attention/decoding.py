"""Decodes token by token with a KV cache, and compares with the reference's pass over it all."""

from collections import OrderedDict
from typing import Any

import torch
from torch import Tensor

from te_conformance.judge.measure import Measure
from te_conformance.judge.statistically import judge_tensor
from te_conformance.reference.arithmetic import Exact, Ideal
from te_conformance.reference.layers import LayerFormula
from te_conformance.reference.modules import Formulas
from te_conformance.spec.grid import Row
from te_conformance.spec.layers import Layer
from te_conformance.targets.base import Parts
from te_conformance.workloads.attention.rope import cumulative
from te_conformance.workloads.grid.blocks import HEADS, LENGTH, WIDTH, Block, gaussian, tokens_of
from te_conformance.workloads.grid.model import fill

# For each step, the new tokens of each sequence. The prompts differ, and the first one ends early.
STEPS = [{0: 13, 1: 8, 2: 16}, *[{0: 1, 1: 1, 2: 1}] * 3, *[{1: 1, 2: 1}] * 6]
SEQUENCES = 3
CAPACITY = 256
"""FlashAttention 2 takes no smaller cache, and no smaller page."""


@torch.no_grad()
def compare(target: Parts, row: Row, page: int | None, seed: int) -> list[Measure]:
    dtype, batch_first = row.precision.dtype, row.has("qkv_format:bshd")
    block = Block(target, row, target.device, dtype).eval()
    weights = block.draw(seed)
    for name, parts in block.parts().items():
        fill(parts, weights[name])
    pages = page and {"page_size": page, "total_num_pages": SEQUENCES * CAPACITY // page}
    cache = target.part("InferenceParams", "head_dim_k")(
        SEQUENCES,
        CAPACITY,
        num_heads_kv=block.init.get("num_gqa_groups", HEADS),
        head_dim_k=WIDTH // HEADS,
        dtype=dtype,
        qkv_format="bshd" if batch_first else "sbhd",
        is_paged=bool(page),
        **pages or {},
    )

    def by_sequence(t: Tensor) -> Tensor:
        """It is its own inverse."""
        return t if batch_first else t.transpose(0, 1)

    x = gaussian((*tokens_of(row, SEQUENCES), WIDTH), seed).to(dtype)
    got, done = torch.zeros(SEQUENCES, LENGTH, WIDTH, dtype=dtype), [0] * SEQUENCES
    for step in STEPS:
        spans = {i: slice(done[i], done[i] + count) for i, count in step.items()}
        new = [by_sequence(x)[i, span] for i, span in spans.items()]
        tokens = by_sequence(torch.nn.utils.rnn.pad_sequence(new, batch_first=True))
        tokens = tokens.contiguous().to(target.device)
        cache.pre_step(OrderedDict(step))
        bounds = cumulative(list(step.values()), target.device)
        given: dict[str, Any] = {"cu_seqlens_q": bounds, "cu_seqlens_kv": bounds}
        given |= {"max_seqlen_q": max(step.values()), "max_seqlen_kv": CAPACITY}
        given |= {"attn_mask_type": "padding_causal", "inference_params": cache}
        arguments = block.arguments(tokens)
        if "rotary_pos_emb" in arguments:  # It must reach to the end of the cache.
            arguments["rotary_pos_emb"] = arguments["rotary_pos_emb"].tile(
                CAPACITY // LENGTH, 1, 1, 1
            )
        (y,) = block.module(tokens, **arguments | given)
        for (i, span), own in zip(spans.items(), by_sequence(y).cpu(), strict=False):
            got[i, span], done[i] = own[: step[i]], span.stop

    def whole(arithmetic: Exact) -> Tensor:
        formulas = Formulas({name: w.double() for name, w in weights.items()}, arithmetic)
        layer = Layer(row.module, block.init, block.arguments(x))
        return by_sequence(LayerFormula(formulas, layer).outputs(x.double())[0])

    exact, ideal, position = whole(Exact()), whole(Ideal(row.precision)), torch.arange(LENGTH)
    prompts = position < torch.tensor(list(STEPS[0].values()))[:, None]
    phases = {"prompts": prompts, "decoded": ~prompts & (position < torch.tensor(done)[:, None])}
    return [
        measure
        for name, own in phases.items()
        for measure in judge_tensor(name, got[own], exact[own], ideal[own], quantized=False)
    ]
