"""Linears with quantized parameters, and what their next forward and backward pass read of them."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from te_conformance.judge.exactly import equal
from te_conformance.judge.measure import Measure
from te_conformance.judge.updates import judge_quantized
from te_conformance.spec import Precision
from te_conformance.targets.base import Parts


class StoredWeights:
    """A Linear for each shape of a weight. `options` are those of `quantized_model_init`."""

    def __init__(
        self,
        target: Parts,
        precision: Precision,
        shapes: Sequence[tuple[int, int]],
        seed: int,
        **options: bool,
    ) -> None:
        assert precision.recipe
        self.target, self.recipe, self.dtype = target, precision.recipe, precision.dtype
        self.generator = torch.Generator().manual_seed(seed)
        self.initial = [self.draw(shape).to(self.dtype) for shape in shapes]
        with target.storing(self.recipe, **options):
            self.modules = [self._linear(weight) for weight in self.initial]
        self.weights: list[Any] = [module.weight for module in self.modules]

    def draw(self, shape: Sequence[int]) -> Tensor:
        """Each 32 x 32 patch has its own magnitude, so that a misplaced or stale scale shows."""
        exponents = torch.rand([-(-size // 32) for size in shape], generator=self.generator) * -6
        patches = exponents.exp2().repeat_interleave(32, 0).repeat_interleave(32, 1)
        return torch.randn(*shape, generator=self.generator) * patches[: shape[0], : shape[1]]

    def scales(self) -> list[float | None]:
        """The scales with which delayed scaling will cast next."""
        states = (self.target.scaling_state(module).get("weight") for module in self.modules)
        return [float(state.scale) if state else None for state in states]

    def judge(
        self, masters: Sequence[Tensor], scales: Sequence[float | None], when: str
    ) -> Iterator[Measure]:
        """Takes a forward and a backward pass. `scales` are those from before the update."""
        for index, (module, master) in enumerate(zip(self.modules, masters, strict=True)):
            at = f"{when}, parameter {index}"
            for name, got in self.read(module).items():
                source = master.T if "backward" in name else master
                yield judge_quantized(name, got, source, self.recipe, scales[index], at)
            if state := self.target.scaling_state(module).get("weight"):
                why = "the next scale follows from the amax that the cast records"
                yield equal("recorded amax", state.history[-1], master.abs().max(), why)

    def _linear(self, weight: Tensor) -> Any:
        return self.target.part("Linear")(
            *reversed(weight.shape),
            bias=False,
            params_dtype=self.dtype,
            device=self.target.device,
            init_method=lambda empty: empty.detach().copy_(weight),
        )

    def read(self, module: Any) -> dict[str, Tensor]:
        """Every recipe casts a diagonal matrix exactly, so a product with it shows the weight."""
        # With this amax NVFP4's scales are exact, and stochastic rounding has nothing to decide.
        diagonal = 448 * 6 / 1024 if self.recipe.scaling == "nvfp4" else 1
        height, width = module.weight.shape
        stored, tokens = module.weight.detach().float(), max(height, width)
        x, dy = (
            torch.eye(tokens, size, dtype=self.dtype, device=self.target.device) * diagonal
            for size in (width, height)
        )
        with self.target.autocast(self.recipe):
            y = module(x.requires_grad_())
        y.backward(dy)
        assert x.grad is not None
        return {
            "stored weight": stored.cpu(),
            "weight in the forward pass": y.detach().cpu().double()[:width].T / diagonal,
            "weight in the backward pass": x.grad.cpu().double()[:height].T / diagonal,
        }
