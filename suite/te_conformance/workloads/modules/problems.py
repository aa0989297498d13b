"""One forward and backward pass: seeded tensors, and how a target or a reference runs them."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from te_conformance.judge.measure import Measure
from te_conformance.judge.modules import judge_module
from te_conformance.reference.arithmetic import Exact, Ideal
from te_conformance.reference.layers import LayerFormula
from te_conformance.reference.modules import Formulas
from te_conformance.spec import (
    OPERANDS,
    Attending,
    Attention,
    Linear,
    ModuleSpec,
    Norm,
    Precision,
    Recipe,
)
from te_conformance.spec.layers import layer_of
from te_conformance.targets.base import Target

WARMUP_STEPS = 4

T = TypeVar("T")
Results = dict[str, Tensor]
"""`output`, and `grad(name)` for the input and each parameter."""


@dataclass(frozen=True)
class Data:
    """Magnitudes of the tensors. All are Gaussian: same-signed operands accumulate large errors."""

    input: float = 1.0
    weight: float = 1.0
    gradient: float = 1.0
    bias: float = 0.25
    offset: float = 0.0
    """Added to the input, in standard deviations."""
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
    _kept: dict[str, tuple[Precision, Any]] = field(default_factory=dict, init=False, repr=False)

    def run(
        self, target: Target, module: nn.Module, recipe: Recipe | None, **options: object
    ) -> Results:
        """One step on the target, from cleared gradients. `options` go to the module's call."""
        results = self.run_on_device(target, module, recipe, **options)
        return {name: tensor.cpu() for name, tensor in results.items()}

    def run_on_device(
        self, target: Target, module: nn.Module, recipe: Recipe | None, **options: object
    ) -> Results:
        module.zero_grad()
        x = self.x.to(target.device).detach().requires_grad_()
        if self.padding is not None:
            options["attention_mask"] = self.padding[:, None, None, :].to(target.device)
        with target.autocast(recipe):
            y = module(x, *layer_of(self.spec).call.values(), **options)
        if isinstance(y, tuple):  # The bias was returned.
            y = y[0] + y[1]
        y.backward(self.dy.to(target.device))
        parameters = {name: p for name, p in module.named_parameters() if p.numel()}
        return self._results(y, {"input": x} | parameters, Tensor.detach)

    def run_after_warmup(
        self, target: Target, recipe: Recipe | None, module: nn.Module | None = None
    ) -> Results:
        """A step, once delayed scales have adapted to this batch. The default is a new module."""
        if module is None:
            module = target.build(self.spec, self.weights)
        if recipe and recipe.scaling == "delayed":
            # Scales converge one GEMM per step, since each depends on those upstream.
            for _ in range(1 if isinstance(self.spec, Linear) else WARMUP_STEPS):
                self.run_on_device(target, module, recipe)
        return self.run(target, module, recipe)

    def judge(self, got: Results, precision: Precision) -> list[Measure]:
        """Compares with the exact and ideal results, which are cached for all targets."""
        return judge_module(self.spec, precision, got, self.exact, self.ideal(precision))

    @cached_property
    def exact(self) -> Results:
        return self.solve(Exact())

    def ideal(self, precision: Precision) -> Results:
        return self.once("ideal", precision, lambda: self.solve(Ideal(precision)))

    def once(self, name: str, precision: Precision, compute: Callable[[], T]) -> T:
        """Caches one reference per name. Steady-state delayed scaling equals current scaling."""
        if precision.recipe and precision.recipe.scaling == "delayed":
            precision = replace(precision, recipe=replace(precision.recipe, scaling="current"))
        if name not in self._kept or self._kept[name][0] != precision:
            self._kept[name] = (precision, compute())
        return self._kept[name][1]

    def solve(self, arithmetic: Exact) -> Results:
        """Computes the step with the reference implementation."""
        formulas, y = self._forward(arithmetic)
        y.backward(self.dy.double().contiguous())
        return self._results(y, formulas.weights, arithmetic.store)

    def gemm_operands(self, arithmetic: Exact) -> dict[str, Tensor]:
        """The reference's GEMM operands before quantization, keyed like the delayed scales."""
        formulas, y = self._forward(arithmetic)
        products = [product for _, _, product in formulas.gemms.values()]
        gradients = torch.autograd.grad(y, products, self.dy.double().contiguous())
        return {
            gemm + operand: tensor.detach()
            for (gemm, (x, weight, _)), dy in zip(formulas.gemms.items(), gradients, strict=True)
            for operand, tensor in zip(OPERANDS, (x, weight, dy), strict=True)
        }

    def _forward(self, arithmetic: Exact) -> tuple[Formulas, Tensor]:
        given = {"input": self.x} | self.weights
        leaves = {name: t.double().contiguous().requires_grad_() for name, t in given.items()}
        formulas, layer = Formulas(leaves, arithmetic), layer_of(self.spec)
        if self.padding is not None:
            layer = replace(layer, call={"attention_mask": self.padding[:, None, None, :]})
        return formulas, LayerFormula(formulas, layer).outputs(leaves["input"])[0]

    def _results(
        self, y: Tensor, leaves: Mapping[str, Tensor], keep: Callable[[Tensor], Tensor]
    ) -> Results:
        # Outputs at padded positions depend on the attention backend.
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


def _blank(x: Tensor, spec: ModuleSpec, padding: Tensor | None) -> Tensor:
    if padding is None or not isinstance(spec, Attending):
        return x
    return x.masked_fill(
        (padding if spec.layout == "bshd" else padding.T)[..., None].to(x.device), 0
    )
