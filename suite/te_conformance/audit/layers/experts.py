"""The experts of a `transformers` model, which keeps each projection as one 3-D parameter."""

from collections.abc import Mapping, Sequence
from inspect import signature
from typing import Any

import torch
from torch import Tensor, nn

from te_conformance.audit.layers.base import (
    Call,
    Layer,
    Multiply,
    Operands,
    Tensors,
    by_group,
    multiply_unquantized,
)
from te_conformance.spec import PrecisionName


def holds_experts(module: nn.Module) -> bool:
    """`transformers` sets these on the modules that follow its interface for experts."""
    flags = all(hasattr(module, flag) for flag in ("has_gate", "has_bias", "is_transposed"))
    return flags and isinstance(down := getattr(module, "down_proj", 0), Tensor) and down.dim() == 3


class Experts(Layer):
    """Two grouped GEMMs. Its operands have names such as `down_proj.expert3_input`."""

    @property
    def grouped(self) -> bool:
        return True

    @property
    def gemms(self) -> list[str]:
        return ["gate_up_proj" if self.module.has_gate else "up_proj", "down_proj"]

    def call(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Call:
        bound = signature(type(self.module).forward).bind(self.module, *args, **kwargs)
        _, x, chosen, shares = bound.args[:4]
        count = len(self.module.down_proj)
        # Under expert parallelism, other ranks' experts have numbers past the last one.
        groups = chosen.flatten().bincount(minlength=count)[:count].tolist()
        return Call(x, groups, (chosen, shares))

    def weights(self) -> Tensors:
        return {
            prefix: weight
            for gemm in self.gemms
            for prefix, weight in zip(self._prefixes(gemm), self._matrices(gemm), strict=True)
        }

    def parameters(self, gemm: str) -> Tensors:
        biases = getattr(self.module, f"{gemm}_bias") if self.module.has_bias else []
        found = {f"weight{i}": weight for i, weight in enumerate(self._matrices(gemm))}
        return found | {f"bias{i}": bias for i, bias in enumerate(biases)}

    def forward(self, call: Call, multiply: Multiply) -> Tensor:
        module, (chosen, shares), (up, down) = self.module, call.args, self.gemms
        order = chosen.flatten().argsort(stable=True)[: sum(call.groups)]
        rows = multiply(up, Call(call.x[order // chosen.shape[-1]], call.groups))
        rows = module._apply_gate(rows) if module.has_gate else module.act_fn(rows)
        rows = multiply(down, Call(rows, call.groups))
        if getattr(module, "has_post_expert_norm", False):
            rows = module._apply_post_expert_norm(rows, chosen.flatten()[order])
        by_token = rows.new_zeros(chosen.numel(), rows.shape[-1]).index_copy(0, order, rows)
        return (by_token.unflatten(0, chosen.shape) * shares[..., None]).sum(-2).to(call.x.dtype)

    def operands(self, call: Call) -> Operands:
        def backward(dy: Tensor) -> Tensors:
            with torch.enable_grad():
                y, _, outputs = self._recomputed(call._replace(x=call.x.detach().requires_grad_()))
                gradients = torch.autograd.grad(y, outputs, dy)
            return self._by_expert(call, "gradient", gradients)

        inputs = self._by_expert(call, "input", self._recomputed(call)[1])
        used = {
            p + "weight": w.detach() for p, w in self.weights().items() if p + "input" in inputs
        }
        return inputs | used, backward

    def why_not(self, precision: PrecisionName) -> str | None:
        if precision == "fp8_delayed":
            return "experts in a 3-D parameter cannot have delayed scaling"
        return super().why_not(precision)

    def _recomputed(self, call: Call) -> tuple[Tensor, list[Tensor], list[Tensor]]:
        """The result, and each GEMM's input and output."""
        inputs, outputs = [], []

        def multiply(gemm: str, inner: Call) -> Tensor:
            cast = {key: p.detach().to(inner.x.dtype) for key, p in self.parameters(gemm).items()}
            inputs.append(inner.x)
            outputs.append(multiply_unquantized(cast, inner))
            return outputs[-1]

        return self.forward(call, multiply), inputs, outputs

    def _by_expert(self, call: Call, operand: str, rows: Sequence[Tensor]) -> Tensors:
        found = Tensors()
        for gemm, x in zip(self.gemms, rows, strict=True):
            found |= by_group(self._prefixes(gemm), call.groups, operand, x)
        return found

    def _prefixes(self, gemm: str) -> list[str]:
        return [f"{gemm}.expert{i}_" for i in range(len(self.module.down_proj))]

    def _matrices(self, gemm: str) -> Sequence[Tensor]:
        weight = getattr(self.module, gemm)
        return (weight.mT if self.module.is_transposed else weight).unbind()
