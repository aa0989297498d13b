"""How a layer is split over the ranks, and data on which the split changes no cast."""

from dataclasses import dataclass, replace
from typing import Literal

import torch
from torch import Tensor

from te_conformance.spec import LayerNormLinear, LayerNormMLP, Linear, Precision
from te_conformance.spec.grid import Row
from te_conformance.workloads.distributed.ranks import WORLD
from te_conformance.workloads.modules import problems
from te_conformance.workloads.modules.problems import Data, Problem

Shardable = Linear | LayerNormLinear | LayerNormMLP
# A shard has 128 features, so that no block lies across two ranks.
LAYERS: dict[str, Shardable] = {
    "norm_column": LayerNormLinear(128, 256),
    "rms_column": LayerNormLinear(128, 256, "off", "RMSNorm", zero_centered_gamma=True),
    "column": Linear(128, 256),
    "row": Linear(256, 128),
    "mlp": LayerNormMLP(256, 256),
    "pair": LayerNormMLP(256, 256),  # Megatron's: a LayerNormLinear, GELU and a Linear.
}
_IN_STORED_IDS = {
    "fuse_wgrad_accumulation": "fused_wgrad",
    "save_original_input": "original_input",
    "return_layernorm_output_gathered": "gathered_norm_output",
    "return_layernorm_output": "norm_output",
    "frozen:matrices": "frozen",
    "is_first_microbatch": "cached",
    "checkpoint": "recompute",
    "quantized_model_init": "fp8_parameters",
    "no_grad": "evaluation",
    "device:meta": "deferred_init",
    "FusedAdam": "fused_adam",
}


@dataclass(frozen=True)
class Sharding:
    layer: str
    split: Literal["tensor", "sequence", "fsdp"]
    options: tuple[str, ...] = ()
    """Those of the grid, and `short`, `uneven` and `no_reshard`."""

    def __str__(self) -> str:
        options = "+".join(_IN_STORED_IDS.get(name, name) for name in self.options)
        return "-".join([self.split, self.layer, options or "plain"])

    def row(self, precision: Precision) -> Row:
        recipe = precision.recipe.scaling if precision.recipe else "bf16"
        return Row(type(self.spec).__name__, recipe).only(self.options)

    @property
    def spec(self) -> Shardable:
        return LAYERS[self.layer]

    def axis(self, name: str) -> int | None:
        """The axis along which a tensor, or its gradient, is split. None: each rank has it all."""
        name = name.removeprefix("grad(").removesuffix(")")
        if self.split == "fsdp":
            return 0 if name in ("input", "output", *self.spec.parameters()) else None
        tokens = 0 if self.split == "sequence" else None
        axes = {"input": tokens, "output": tokens, "norm output": tokens}
        if isinstance(self.spec, LayerNormMLP):
            axes |= {"fc1_weight": 0, "fc1_bias": 0, "fc2_weight": 1}
        elif self.layer == "row":
            axes |= {"input": -1, "weight": 1}
        else:
            axes |= {"output": -1, "weight": 0, "bias": 0}
        return axes.get(name)

    def shard(self, name: str, whole: Tensor, rank: int | None) -> Tensor:
        """Rank None is the one-rank run."""
        axis = self.axis(name)
        return whole if axis is None or rank is None else whole.chunk(WORLD, axis)[rank]

    def draw(self, precision: Precision, seed: int, second: bool = False) -> Problem:
        """The input's amax lies in the last tokens, and the gradient's in the first."""
        tokens = (96 if "short" in self.options else 128, 2)
        magnitude = 0.5 if second else 1.0
        data = Data(input=magnitude, gradient=magnitude)
        whole = problems.draw(self.spec, precision.dtype, tokens, data, seed + second)
        whole.x[-1, -1, 0] = 12 * magnitude  # An outlier, because a norm would undo a factor.
        whole.dy[: tokens[0] // WORLD] *= 3
        if precision.recipe and precision.recipe.scaling in ("current", "nvfp4"):
            return self._with_equal_amax(whole, second)
        return whole

    def _with_equal_amax(self, whole: Problem, second: bool) -> Problem:
        """Where each rank rightly scales by its own amax, the shards are rotations of one."""

        def levelled(name: str, tensor: Tensor, shift: int) -> Tensor:
            axis = self.axis(name)
            if axis is None:
                return tensor
            first = self.shard(name, tensor, 0)
            return torch.cat([first.roll(rank * shift, axis) for rank in range(WORLD)], axis)

        # Shifts differ, so that the ranks' products do, and keep NVFP4's groups of 16 together.
        x, dy = levelled("input", whole.x, 16), levelled("output", whole.dy, 32)
        weights = {n: levelled(n, w, 48) if n == "weight" else w for n, w in whole.weights.items()}
        if self.split == "fsdp":
            # FSDP's shards must share their amax. Only `uneven` asks that of loading too.
            uneven = second or "device:meta" not in self.options or "uneven" in self.options
            return replace(whole, x=x, dy=dy, weights=whole.weights if uneven else weights)
        if isinstance(self.spec, LayerNormMLP):
            return whole
        if self.layer == "row":
            return replace(whole, weights=weights, x=x)
        return replace(whole, weights=weights, dy=dy)
