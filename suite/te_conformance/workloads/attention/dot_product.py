"""Calls DotProductAttention as trainers do, and compares it with the reference."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from te_conformance.judge.measure import Measure
from te_conformance.judge.modules import judge_module
from te_conformance.reference.arithmetic import Exact, Ideal
from te_conformance.reference.attention import AttentionFormula
from te_conformance.spec import Attention, Precision
from te_conformance.spec.attention import Batch, Call, Core
from te_conformance.targets.base import Parts
from te_conformance.workloads.attention.rope import cumulative
from te_conformance.workloads.modules.problems import Results


@dataclass(frozen=True)
class AttentionPass:
    """One forward and backward pass. Tensors are [token, head, channel], padding included."""

    formula: AttentionFormula
    precision: Precision
    inputs: dict[str, Tensor]
    dy: Tensor

    @classmethod
    def draw(cls, core: Core, call: Call, precision: Precision, seed: int) -> "AttentionPass":
        generator = torch.Generator().manual_seed(seed)

        def gaussian(batch: Batch, heads: int, channels: int) -> Tensor:
            shape = (len(is_token(batch)), heads, channels)
            return torch.randn(shape, generator=generator).to(precision.dtype)

        inputs = {
            "query": gaussian(call.queries, core.heads, core.channels),
            "key": gaussian(call.keys, core.kv_heads, core.channels),
            "value": gaussian(call.keys, core.kv_heads, core.value_channels),
        }
        dy = gaussian(call.queries, core.heads, core.value_channels)
        dy[~is_token(call.queries)] = 0
        hidden = None
        if call.mask == "arbitrary":
            shape = (max(call.queries.lengths), max(call.keys.lengths))
            hidden = (torch.rand(shape, generator=generator) < 0.5).fill_diagonal_(False)
        return cls(AttentionFormula(core, call, hidden), precision, inputs, dy)

    def leaves(self, device: torch.device) -> list[Tensor]:
        """Query, key and value in the call's layout."""
        call = self.formula.call
        return [
            x.unflatten(0, batch.shape).to(device, copy=True).requires_grad_()
            for x, batch in zip(
                self.inputs.values(), (call.queries, call.keys, call.keys), strict=True
            )
        ]

    def forward(self, module: nn.Module, leaves: Sequence[Tensor], **options: object) -> Tensor:
        call, hidden, device = self.formula.call, self.formula.hidden, leaves[0].device
        if hidden is not None:
            options["attention_mask"] = hidden[None, None].to(device)
        if call.alibi:
            options["core_attention_bias_type"] = "alibi"
        qkv = [*leaves]
        if call.views:
            count, axis = int(call.views.strip("hd")), -2 if call.views.startswith("h") else -3
            qkv[-count:] = torch.stack(qkv[-count:], axis).unbind(axis)
        cross = module.attention_type == "cross"
        return module(*qkv, **lengths_of(call, device, cross), **options)

    def backward(self, y: Tensor, leaves: Sequence[Tensor]) -> Results:
        y.backward(self.dy.to(y.device).view(*self.formula.call.queries.shape, -1))
        return self._results(y, leaves)

    def solve(self, arithmetic: Exact) -> Results:
        leaves = [x.double().requires_grad_() for x in self.inputs.values()]
        y = self.formula(arithmetic, *map(arithmetic.store, leaves))
        y.backward(self.dy.double())
        return self._results(y, leaves)

    def judge(self, got: Results) -> list[Measure]:
        core, precision = self.formula.core, self.precision
        spec = Attention(core.heads, core.kv_heads, core.channels)
        return judge_module(spec, precision, got, self.solve(Exact()), self.solve(Ideal(precision)))

    def _results(self, y: Tensor, leaves: Sequence[Tensor]) -> Results:
        results = {"output": y}
        for name, leaf in zip(self.inputs, leaves, strict=True):
            if leaf.grad is None:
                raise AssertionError(f"{name} got no gradient")
            results[f"grad({name})"] = leaf.grad
        return self.without_padding(results)

    def without_padding(self, results: Results) -> Results:
        """There, results depend on the backend."""
        call = self.formula.call
        real = map(is_token, (call.queries, call.queries, call.keys, call.keys))
        return {
            name: t.detach().cpu().reshape(len(rows), -1)[rows]
            for (name, t), rows in zip(results.items(), real, strict=True)
        }


def build(target: Parts, core: Core, call: Call, **options: object) -> nn.Module:
    """A module whose defaults suit `call`."""
    for name in ("softmax_scale", "softmax_type", "softcap", "attention_dropout"):
        if asdict(core)[name] != asdict(Core())[name]:
            options[name] = asdict(core)[name]
    return target.part("DotProductAttention", *options)(
        core.heads,
        (core.channels, core.value_channels),
        num_gqa_groups=core.kv_heads,
        attention_type="cross" if call.key_lengths else "self",
        **_settings(call),
        **options,
    )


def compare(
    target: Parts, core: Core, calls: Sequence[Call], precision: Precision, seed: int
) -> list[Measure]:
    """One module takes all forward passes, and then all backward passes, as in a pipeline."""
    module, started, measures = build(target, core, calls[0]), [], []
    for i, call in enumerate(calls):
        step = AttentionPass.draw(core, call, precision, seed + i)
        leaves = step.leaves(target.device)
        started.append((step, step.forward(module, leaves, **_settings(call) if i else {}), leaves))
    for i, (step, y, leaves) in enumerate(started):
        prefix = f"call {i + 1}: " * (len(calls) > 1)
        judged = step.judge(step.backward(y, leaves))
        measures += [replace(measure, subject=prefix + measure.subject) for measure in judged]
    return measures


def is_token(batch: Batch) -> Tensor:
    real = torch.zeros(batch.shape, dtype=torch.bool).flatten()
    for tokens in batch.sequences:
        real[tokens] = True
    return real


def lengths_of(call: Call, device: torch.device, cross: bool = False) -> dict[str, Any]:
    """The arguments that tell TE where the sequences end."""
    sides = {"q": call.queries, "kv": call.keys}
    if "padding" not in call.mask:
        return {}
    if call.queries.layout != "thd":
        masks = tuple(_padding(batch).to(device) for batch in sides.values())
        return {"attention_mask": masks if cross else masks[0]}
    options: dict[str, Any] = {}
    for side, batch in sides.items():
        options[f"cu_seqlens_{side}"] = cumulative(batch.lengths, device)
        if batch.multiple > 1:
            options[f"cu_seqlens_{side}_padded"] = cumulative(batch.padded_lengths, device)
        if call.gives_max_seqlen:
            options[f"max_seqlen_{side}"] = max(batch.padded_lengths)
    return options


def _padding(batch: Batch) -> Tensor:
    return torch.arange(max(batch.lengths)) >= torch.tensor(batch.lengths).view(-1, 1, 1, 1)


def _settings(call: Call) -> dict[str, Any]:
    """Arguments of both the constructor and the call."""
    window = call.window or (-1, 0 if "causal" in call.mask else -1)
    return {"qkv_format": call.queries.layout, "attn_mask_type": call.mask, "window_size": window}
