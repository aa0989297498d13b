"""One forward and backward pass: seeded tensors, and how a target or a reference runs them."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from te_conformance.reference.arithmetic import Exact, Ideal
from te_conformance.reference.modules import Formulas
from te_conformance.spec import (
    OPERANDS,
    Attending,
    Attention,
    GroupedLinear,
    Linear,
    ModuleSpec,
    Norm,
    Recipe,
)
from te_conformance.targets.base import Target

SETTLING_STEPS = 4

Results = dict[str, Tensor]
"""`output`, and `grad(name)` for the input and each parameter."""


@dataclass(frozen=True)
class Data:
    """The character of the tensors. All are Gaussian: same-signed operands defeat tensor cores."""

    input: float = 1.0
    weight: float = 1.0
    gradient: float = 1.0
    bias: float = 0.25
    offset: float = 0.0
    """Added to the input, in units of its spread."""
    outlier: float = 1.0
    """Multiplies every 16th channel of the input."""
    blocks: bool = False
    """Whether each 16x16 patch of the input and the incoming gradient has its own magnitude."""
    strided: bool = False
    """Whether the input and the incoming gradient are transposed views."""


@dataclass(frozen=True)
class Problem:
    spec: ModuleSpec
    weights: dict[str, Tensor]
    x: Tensor
    dy: Tensor
    padding: Tensor | None = None
    """[batch, sequence], true where there is no token."""

    def run(
        self, target: Target, module: nn.Module, recipe: Recipe | None, **options: object
    ) -> Results:
        """One step on the target, from cleared gradients. `options` go to the module's call."""
        module.zero_grad()
        x = self.x.to(target.device).detach().requires_grad_()
        if self.padding is not None:
            options["attention_mask"] = self.padding[:, None, None, :].to(target.device)
        with target.autocast(recipe):
            y = module(x, *_group_sizes(self.spec), **options)
        if isinstance(y, tuple):  # The bias was returned.
            y = y[0] + y[1]
        y.backward(self.dy.to(target.device))
        parameters = {name: p for name, p in module.named_parameters() if p.numel()}
        return self._results(y, {"input": x} | parameters, Tensor.cpu)

    def settle(self, target: Target, recipe: Recipe | None) -> Results:
        """A step on a new module, once delayed scales have adapted to this batch."""
        module = target.build(self.spec, self.weights)
        if recipe and recipe.scaling == "delayed":
            # A GEMM sees sound operands only after the scales upstream of it are right.
            for _ in range(1 if isinstance(self.spec, Linear) else SETTLING_STEPS):
                self.run(target, module, recipe)
        return self.run(target, module, recipe)

    def operands(self, ideal: Ideal) -> dict[str, Tensor]:
        """A Linear's three operands as its GEMMs see them, and their transposed copies."""
        given = zip(OPERANDS, (self.x, self.weights["weight"], self.dy), strict=True)
        operands = {}
        for operand, tensor in given:
            operands[str(operand)] = ideal.quantize(operand, tensor)
            operands[f"{operand}.T"] = ideal.quantize_columns(operand, tensor)
        return operands

    def solve(self, arithmetic: Exact) -> Results:
        """The same step in the reference."""
        given = {"input": self.x} | self.weights
        leaves = {name: t.double().contiguous().requires_grad_() for name, t in given.items()}
        y = Formulas(leaves, arithmetic).module(self.spec, leaves["input"], self.padding)
        y.backward(self.dy.double().contiguous())
        return self._results(y, leaves, arithmetic.store)

    def _results(
        self, y: Tensor, leaves: dict[str, Tensor], keep: Callable[[Tensor], Tensor]
    ) -> Results:
        # What a layer writes at a padded position is up to the attention backend.
        results = {"output": _blank(keep(y.detach()), self.spec, self.padding)}
        for name, leaf in leaves.items():
            if leaf.grad is None:
                raise AssertionError(f"{name} got no gradient")
            results[f"grad({name})"] = keep(leaf.grad.clone())
        if isinstance(self.spec, Attention):
            parts = results.pop("grad(input)").split(list(self.spec.parts.values()), -1)
            results |= {f"grad({name})": t for name, t in zip(self.spec.parts, parts, strict=True)}
        return results


def draw(
    spec: ModuleSpec, dtype: torch.dtype, tokens: tuple[int, ...], data: Data, seed: int
) -> Problem:
    """`tokens` is the input's shape without its last axis, in the module's own layout."""
    generator = torch.Generator().manual_seed(seed)

    def gaussian(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator)

    def parameter(name: str, shape: tuple[int, ...]) -> Tensor:
        if len(shape) == 2:  # Keeps activations near 1, so that attention and GELU are not linear.
            return gaussian(*shape) * data.weight / shape[1] ** 0.5
        if "bias" in name:  # TE rounds the bias of an FP8 GEMM to BF16 even in FP32.
            is_beta = "norm" in name.rpartition(".")[2] or isinstance(spec, Norm)
            return (gaussian(*shape) * (0.25 if is_beta else data.bias)).bfloat16()
        return gaussian(*shape) / 4 + (not getattr(spec, "zero_centered_gamma", False))

    weights = {name: parameter(name, shape).to(dtype) for name, shape in spec.parameters().items()}
    x = (gaussian(*tokens, spec.width) + data.offset) * data.input
    x[..., ::16] *= data.outlier
    dy = gaussian(*tokens, getattr(spec, "out", spec.width)) * data.gradient
    if data.blocks:
        x, dy = (t * _patchwork(t.shape, generator) for t in (x, dy))
    padding = None
    if isinstance(spec, Attending) and "padding" in spec.mask:
        batch, length = tokens if spec.layout == "bshd" else reversed(tokens)
        padding = torch.arange(length) >= torch.linspace(length, length // 2, batch)[:, None]
    x, dy = x.to(dtype), _blank(dy, spec, padding).to(dtype)
    if data.strided:
        x, dy = (t.transpose(0, -1).contiguous().transpose(0, -1) for t in (x, dy))
    return Problem(spec, weights, x, dy, padding)


def _patchwork(shape: torch.Size, generator: torch.Generator) -> Tensor:
    exponents = torch.rand(shape[:-1].numel() // 16, shape[-1] // 16, generator=generator) * 4 - 2
    return exponents.exp2().repeat_interleave(16, 0).repeat_interleave(16, 1).view(shape)


def _group_sizes(spec: ModuleSpec) -> list[list[int]]:
    return [list(spec.rows)] if isinstance(spec, GroupedLinear) else []


def _blank(x: Tensor, spec: ModuleSpec, padding: Tensor | None) -> Tensor:
    if padding is None or not isinstance(spec, Attending):
        return x
    return x.masked_fill((padding if spec.layout == "bshd" else padding.T)[..., None], 0)
