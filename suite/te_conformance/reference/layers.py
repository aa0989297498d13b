"""Reference formulas of TE's modules under any of their arguments, as TE documents them."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from te_conformance.reference.arithmetic import standing_for
from te_conformance.reference.attention import ages, attend
from te_conformance.reference.modules import ACTIVATIONS, Formulas
from te_conformance.spec import NORM_EPS
from te_conformance.spec.layers import Layer


@dataclass(frozen=True)
class LayerFormula:
    formulas: Formulas
    layer: Layer

    @cached_property
    def arguments(self) -> Mapping[str, Any]:
        return {**self.layer.init, **self.layer.call}

    def outputs(self, x: Tensor) -> list[Tensor]:
        """The output with its bias added, then any further output."""
        given, extra = self.arguments.get, x
        if given("fp8_grad"):
            x = self.formulas.arithmetic.with_fp8_gradient(x)
        match self.layer.kind:
            case "LayerNorm" | "RMSNorm":
                y = self.norm("", x)
            case "Linear" | "ops.Linear":
                y = self.formulas.linear("", x)
            case "LayerNormLinear":
                extra = self.norm("layer_norm_", x)
                y = self.formulas.linear("", extra)
            case "LayerNormMLP" | "ops.Sequential":
                y, normed = self.mlp("", x)
                extra = x if given("MakeExtraOutput") else normed
            case "GroupedLinear" if given("gates"):
                y = self.routed(x.flatten(0, -2)).unflatten(0, x.shape[:-1])
            case "GroupedLinear" | "ops.GroupedLinear":
                groups = enumerate(x.flatten(0, -2).split(given("m_splits")))
                y = torch.cat([self.formulas.group(*g) for g in groups]).unflatten(0, x.shape[:-1])
            case "MultiheadAttention":
                y, extra = self.attention("", x, given("encoder_output"), "")
            case "DotProductAttention":
                y = self.context("", self.store(x), None, "")
            case _:
                y = self.transformer_layer(x)
        if given("fp8_output"):
            y = self.formulas.arithmetic.as_fp8(y)
        if given("labels"):
            y = self.store(y + self.losses(self.store(y)) / math.sqrt(y.shape[-1]))
        if given("ConstantScale"):
            y = self.store(y * self.arguments["ConstantScale"])
        if given("AddExtraInput"):
            y = self.store(y + x.tile(y.shape[-1] // x.shape[-1]))
        return [y, extra] if given("return_layernorm_output") or given("MakeExtraOutput") else [y]

    def store(self, x: Tensor) -> Tensor:
        return self.formulas.arithmetic.store(x)

    def routed(self, tokens: Tensor) -> Tensor:
        pattern, tokens = torch.tensor(self.arguments["gates"]), self.store(tokens)
        total: Any = 0
        for expert, gates in enumerate(pattern[torch.arange(len(tokens)) % len(pattern)].T):
            (chosen,) = gates.nonzero(as_tuple=True)
            y = self.formulas.group(expert, self.store(tokens[chosen])) * gates[chosen, None]
            total = total + y.new_zeros(len(tokens), y.shape[-1]).index_add(0, chosen, y)
        return self.store(total)

    def losses(self, y: Tensor) -> Tensor:
        logits, pattern = y.flatten(0, -2), torch.tensor(self.arguments["labels"])
        labels = pattern[torch.arange(len(logits)) % len(pattern)]
        smoothing = self.arguments["label_smoothing"]
        losses = F.cross_entropy(logits, labels, reduction="none", label_smoothing=smoothing)
        return losses.view(*y.shape[:-1], 1)

    def norm(self, name: str, x: Tensor) -> Tensor:
        given = self.arguments.get
        kind, centred = given("normalization", "LayerNorm"), given("zero_centered_gamma", False)
        return self.formulas.norm(name, x, kind, centred, given("eps", NORM_EPS))

    def mlp(self, name: str, x: Tensor) -> tuple[Tensor, Tensor]:
        normed = self.norm(name + "layer_norm_", x)
        hidden = self.formulas.linear(name + "fc1_", normed)
        activated = self.activated(hidden)
        if self.arguments.get("cache_quantized_input"):
            saved = self.formulas.arithmetic.as_fp8(hidden)
            activated = standing_for(self.activated(saved), activated.detach())
        return self.formulas.linear(name + "fc2_", self.store(activated)), normed

    def activated(self, hidden: Tensor) -> Tensor:
        activation = self.arguments.get("activation", "gelu")
        if not activation.endswith("glu"):
            return ACTIVATIONS[activation](hidden)
        run = self.arguments.get("glu_interleave_size", hidden.shape[-1] // 2)
        gate, linear = (t.flatten(-2) for t in hidden.unflatten(-1, (-1, 2, run)).unbind(-2))
        if activation != "clamped_swiglu":
            return self.store(ACTIVATIONS[activation](gate)) * linear
        limit, alpha = (self.arguments["activation_params"][key] for key in ("limit", "alpha"))
        offset = self.arguments["activation_params"].get("glu_linear_offset", 1)
        gate = gate.clamp(max=limit)
        return gate / (1 + torch.exp(-alpha * gate)) * (linear.clamp(-limit, limit) + offset)

    def transformer_layer(self, x: Tensor) -> Tensor:
        given = self.arguments.get

        def joined(x: Tensor, branch: Tensor, normed: Tensor) -> Tensor:
            from_norm = given("apply_residual_connection_post_layernorm")
            return self.store((normed if from_norm else x) + branch)

        attended = self.attention("self_attention.", x, None, "")
        if given("parallel_attention_mlp"):
            return self.store(x + self.store(attended[0] + self.mlp("layernorm_mlp.", x)[0]))
        x = joined(x, *attended)
        if given("layer_type") == "decoder":
            x = joined(
                x, *self.attention("inter_attention.", x, given("encoder_output"), "enc_dec_")
            )
        x = joined(x, *self.mlp("layernorm_mlp.", x))
        return self.norm("layernorm.", x) if given("output_layernorm") else x

    def attention(
        self, name: str, x: Tensor, memory: Tensor | None, prefix: str
    ) -> tuple[Tensor, Tensor]:
        """`prefix` starts the names of the arguments that describe the attention mask."""
        linear = self.formulas.linear
        bare, normed = (
            ("qkv.", "layernorm_qkv.") if memory is None else ("query_layer.", "layernorm_query.")
        )
        has_norm = f"{name}{normed}layer_norm_weight" in self.formulas.weights
        x = self.norm(f"{name}{normed}layer_norm_", x) if has_norm else x
        projected = linear(name + (normed if has_norm else bare), x)
        key_value = None if memory is None else linear(name + "key_value.", memory)
        return linear(name + "proj.", self.context(name, projected, key_value, prefix)), x

    def context(
        self, name: str, projected: Tensor, key_value: Tensor | None, prefix: str
    ) -> Tensor:
        """`projected` holds the queries, and without `key_value` also the keys and values."""
        given, heads = self.arguments.get, self.arguments["num_attention_heads"]
        groups = given("num_gqa_groups", heads)
        if key_value is None:
            query, key, value = self.heads_of(projected, [heads, groups, groups])
        else:
            (query,) = self.heads_of(projected, [heads])
            key, value = self.heads_of(key_value, [groups, groups])
        offset = self.formulas.weights.get(name + "core_attention.softmax_offset")
        length, channels = query.shape[-2:]
        context = attend(
            self.formulas.arithmetic,
            self.positioned(name + "q_norm.", query),
            self.positioned(name + "k_norm.", key),
            value,
            hidden=self.hidden(prefix, length),
            softcap=given("softcap"),
            bias=self.bias(length, channels),
            sink=0 if offset is None else offset.exp()[:, None, None],
        )
        return self.batch_first(context.transpose(1, 2).flatten(2))

    def batch_first(self, x: Tensor) -> Tensor:
        """Swaps the first two axes unless the layout is bshd. It is its own inverse."""
        return x if self.arguments.get("qkv_format") == "bshd" else x.transpose(0, 1)

    def heads_of(self, projected: Tensor, counts: list[int]) -> list[Tensor]:
        """Each is [batch, head, position, channel]. Interleaved, a group's heads are adjacent."""
        groups = min(counts) if self.arguments.get("qkv_weight_interleaved") else 1
        heads = self.batch_first(projected).unflatten(-1, (groups, sum(counts) // groups, -1))
        parts = heads.split([count // groups for count in counts], -2)
        return [part.flatten(2, 3).transpose(1, 2) for part in parts]

    def positioned(self, name: str, x: Tensor) -> Tensor:
        if self.arguments.get("qk_norm_before_rope"):
            return self.rotated(self.head_norm(name, x))
        return self.head_norm(name, self.rotated(x))

    def head_norm(self, name: str, x: Tensor) -> Tensor:
        kind, eps = self.arguments.get("qk_norm_type"), self.arguments.get("qk_norm_eps", 1e-6)
        if kind == "L2Normalization":
            return self.store(x / (x.square().sum(-1, True) + eps).sqrt())
        return self.formulas.norm(name, x, kind, eps=eps) if kind else x

    def rotated(self, x: Tensor) -> Tensor:
        """Pairs of channels are complex numbers: neighbours if interleaved, else a half apart."""
        if "rotary_pos_emb" not in self.arguments:
            return x
        shape, axis = (
            ((-1, 2), -1) if self.arguments.get("rotary_pos_interleaved") else ((2, -1), -2)
        )
        angles = self.arguments["rotary_pos_emb"].flatten(1).unflatten(-1, shape).select(axis, 0)
        turned = torch.complex(*x.unflatten(-1, shape).unbind(axis)) * torch.exp(
            1j * angles.double()
        )
        return self.store(torch.stack([turned.real, turned.imag], axis).flatten(-2))

    def bias(self, length: int, channels: int) -> Tensor | None:
        """What is added to the scaled scores."""
        match self.arguments.get("core_attention_bias_type"):
            case "pre_scale_bias":
                return self.arguments["core_attention_bias"] * (1 / math.sqrt(channels))
            case "post_scale_bias":
                return self.arguments["core_attention_bias"]
            case "alibi":
                slopes = self.arguments["alibi_slopes"][:, None, None]
                return -self.store(slopes * ages(length, length).abs())
        return None

    def hidden(self, prefix: str, length: int) -> Tensor:
        """True where a query may not see a key."""
        kind = self.arguments.get(prefix + "attn_mask_type", "no_mask" if prefix else "causal")
        mask = None if prefix else self.arguments.get("attention_mask")
        if kind == "arbitrary":
            return self.arguments["enc_dec_attn_mask" if prefix else "attention_mask"]
        whole, age = (length, 0 if "causal" in kind else length), ages(length, length)
        earlier, later = self.arguments.get(prefix + "window_size", whole)
        hidden = (age > earlier) | (age < -later)
        return hidden if mask is None else hidden | mask
