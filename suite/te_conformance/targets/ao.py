"""The `torchao` target: a third-party FP8 linear, as an independent test of the checks."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from importlib import import_module
from typing import Any

import torch
from torch import Tensor, nn

from te_conformance.spec import Linear, ModuleSpec, Recipe
from te_conformance.targets.base import ScalingState, load_weights
from te_conformance.targets.scaled_mm.linear import unquantized


@cache
def import_problem() -> str | None:
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)  # It logs each optional kernel that it cannot load.
    try:
        import_module("torchao.float8")
    except Exception as error:  # An incompatible torch causes many exception types.
        return f"torchao does not import: {type(error).__name__}: {error}"
    finally:
        logging.disable(before)
    return None


class TorchaoTarget:
    name = "torchao"
    modules: frozenset[type] = frozenset({Linear})
    recipes = frozenset({"current"})
    rolls_zero_amax = False
    emulated: frozenset[str] = frozenset()

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.recipe: Recipe | None = None

    def build(
        self, spec: ModuleSpec, weights: Mapping[str, Tensor], stored_as: Recipe | None = None
    ) -> nn.Module:
        assert isinstance(spec, Linear)
        return load_weights(_Linear(self, spec, weights["weight"].dtype), weights)

    @contextmanager
    def autocast(self, recipe: Recipe | None) -> Iterator[None]:
        outer, self.recipe = self.recipe, recipe
        try:
            yield
        finally:
            self.recipe = outer

    def scaling_state(self, module: nn.Module) -> dict[str, ScalingState]:
        return {}

    def restore(self, module: nn.Module, state: Mapping[str, Any]) -> None:
        module.load_state_dict(state)

    def reset(self) -> None:
        """Current scaling has no state."""


class _Linear(nn.Linear):
    """torchao converts modules permanently, so each recipe gets a copy sharing the parameters."""

    def __init__(self, target: TorchaoTarget, spec: Linear, dtype: torch.dtype) -> None:
        super().__init__(spec.width, spec.out, spec.bias != "off", target.device, dtype)
        self.target, self.returns_bias = target, spec.bias == "returned"
        self.twins = {format: self._twin(format) for format in ("HYBRID", "E4M3")}

    def forward(self, x: Tensor) -> Any:
        bias = None if self.returns_bias else self.bias
        recipe = self.target.recipe
        y = self.twins[recipe.format](x) if recipe else unquantized(x, self.weight, bias)
        return (y, self.bias) if self.returns_bias else y

    def _twin(self, format: str) -> nn.Module:
        float8 = import_module("torchao.float8")
        gradient = torch.float8_e5m2 if format == "HYBRID" else torch.float8_e4m3fn
        config = float8.Float8LinearConfig(
            cast_config_grad_output=float8.CastConfig(target_dtype=gradient)
        )
        plain = nn.Linear(self.in_features, self.out_features, bias=False, device="meta")
        plain.weight = self.weight
        if not self.returns_bias:
            plain.bias = self.bias
        return float8.convert_to_float8_training(plain, config=config)
