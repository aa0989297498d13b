"""Recipes and precisions. Markers, gates, requirements and cases follow these tables."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

if TYPE_CHECKING:
    import torch

Format = Literal["E4M3", "E5M2"]
Operand = Literal["input", "weight", "gradient"]

OPERANDS: tuple[Operand, ...] = ("input", "weight", "gradient")


@dataclass(frozen=True)
class BlockFormat:
    te_class: str
    capability: tuple[int, int]
    """The lowest compute capability on which TE runs it."""
    width: int
    """Elements per scale, along the summed axis."""
    square_weights: bool = False
    """Whether a weight has one scale per width x width tile."""
    bits: int = 8
    stochastic: bool = False
    """Whether gradients are rounded stochastically."""
    hadamard: bool = False
    """Whether the weight gradient's operands pass through a Hadamard transform."""
    swizzled: bool = False
    """Whether cuBLAS reads its scales in the swizzled layout."""
    multiples: tuple[int, int] = (16, 16)
    """What each dimension of a GEMM must be a multiple of, and what each expert's rows must."""


BLOCK_RECIPES = {
    "block_scaling": BlockFormat("Float8BlockScaling", (9, 0), 128, square_weights=True),
    "mxfp8": BlockFormat("MXFP8BlockScaling", (10, 0), 32, swizzled=True, multiples=(32, 32)),
    "nvfp4": BlockFormat(
        "NVFP4BlockScaling",
        (10, 0),
        16,
        square_weights=True,
        bits=4,
        stochastic=True,
        hadamard=True,
        swizzled=True,
        multiples=(32, 128),
    ),
}
RECIPES = ("delayed", "current", *BLOCK_RECIPES)


@dataclass(frozen=True)
class Recipe:
    """How GEMM operands are quantized. Margin, history and algorithm are delayed scaling's."""

    scaling: str
    """One of `RECIPES`."""
    format: Literal["HYBRID", "E4M3", "E5M2"] = "HYBRID"
    margin: int = 0
    history: int = 16
    amax_algo: Literal["max", "most_recent"] = "max"
    attention: bool = False
    """Whether attention itself runs in FP8 too."""
    power_2_scales: bool = False
    """Current scaling's `use_power_2_scales`. This and the next two are for `te` only."""
    stochastic_rounding: bool = True
    """For a recipe that has it."""
    backward: Literal["high_precision", "dequantized"] | None = None
    """TE's `backward_override`."""

    def __post_init__(self) -> None:
        if self.scaling not in RECIPES:
            raise ValueError(f"unknown recipe {self.scaling!r}; choose from {', '.join(RECIPES)}")

    @property
    def blocks(self) -> BlockFormat | None:
        """None for a recipe with one scale per tensor."""
        return BLOCK_RECIPES.get(self.scaling)

    @property
    def bits(self) -> int:
        return self.blocks.bits if self.blocks else 8

    @property
    def stochastic(self) -> bool:
        return self.blocks is not None and self.blocks.stochastic and self.stochastic_rounding

    @property
    def te_only(self) -> bool:
        return self.power_2_scales or not self.stochastic_rounding or self.backward is not None

    def format_of(self, operand: Operand) -> Format:
        if self.format == "HYBRID":
            return "E5M2" if operand == "gradient" else "E4M3"
        return self.format

    def __str__(self) -> str:
        unusual = {
            "attention": self.attention,
            f"margin{self.margin}": self.margin != Recipe.margin,
            f"history{self.history}": self.history != Recipe.history,
            self.amax_algo: self.amax_algo != Recipe.amax_algo,
            "power_2": self.power_2_scales,
            "nearest": not self.stochastic_rounding,
            f"{self.backward}_backward": self.backward,
        }
        format = [self.format.lower()] * (self.bits == 8)  # NVFP4's is that of its scales.
        return "_".join([self.scaling, *format, *filter(unusual.get, unusual)])


@dataclass(frozen=True)
class Precision:
    """The dtype of parameters and activations, and the FP8 recipe of the GEMMs, if any."""

    dtype_name: Literal["fp32", "bf16", "fp16"]
    recipe: Recipe | None = None

    def __post_init__(self) -> None:
        if self.dtype_name not in ("fp32", "bf16", "fp16"):
            raise ValueError(f"unknown dtype {self.dtype_name!r}; choose 'fp32', 'bf16' or 'fp16'")

    @property
    def dtype(self) -> "torch.dtype":
        import torch  # Here, so that specs load without it.

        return {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.half}[self.dtype_name]

    @property
    def unquantized(self) -> "Precision":
        return Precision(self.dtype_name)

    def __str__(self) -> str:
        return f"{self.dtype_name}_{self.recipe}" if self.recipe else self.dtype_name


def _in_blocks(name: str) -> Precision:
    return Precision("bf16", Recipe(name, "E4M3"))


FP32, BF16, FP16 = Precision("fp32"), Precision("bf16"), Precision("fp16")
DELAYED = Precision("bf16", Recipe("delayed"))
CURRENT = Precision("bf16", Recipe("current"))
BLOCK_SCALING, MXFP8, NVFP4 = map(_in_blocks, ("block_scaling", "mxfp8", "nvfp4"))

IN_BLOCKS = [_in_blocks(name) for name in BLOCK_RECIPES]
STOCHASTIC = [_in_blocks(name) for name, blocks in BLOCK_RECIPES.items() if blocks.stochastic]
ROUND_TO_NEAREST = [precision for precision in IN_BLOCKS if precision not in STOCHASTIC]
SWIZZLED = [_in_blocks(name) for name, blocks in BLOCK_RECIPES.items() if blocks.swizzled]

PrecisionName = Literal[
    "fp8_current", "fp8_delayed", "block_scaling", "mxfp8", "bf16", "fp16", "fp32"
]
PRECISIONS: dict[PrecisionName, Precision] = {
    "fp8_current": CURRENT,
    "fp8_delayed": DELAYED,
    "block_scaling": BLOCK_SCALING,
    "mxfp8": MXFP8,
    "bf16": BF16,
    "fp16": FP16,
    "fp32": FP32,
}
"""What a plan can give a layer, by the name that it stores."""
FP8_BY_RECIPE = {p.recipe.scaling: name for name, p in PRECISIONS.items() if p.recipe}


def is_fp8(precision: PrecisionName) -> bool:
    return PRECISIONS[precision].recipe is not None
