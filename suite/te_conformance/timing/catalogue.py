"""Every benchmark that exists, at every level. A baseline entry that is not here has vanished."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from te_conformance.spec import (
    BF16,
    BLOCK_SCALING,
    CURRENT,
    DELAYED,
    IN_BLOCKS,
    LayerNormLinear,
    LayerNormMLP,
    Linear,
    ModuleSpec,
    Norm,
    TransformerLayer,
)
from te_conformance.store.timings import STEP, SWEEP, UNFUSED
from te_conformance.timing.workloads import (
    BlockStep,
    Cast,
    CoreAttention,
    Gemm,
    Generation,
    GroupedGemm,
    Pass,
    TrainingStep,
    Update,
    Workload,
)
from te_conformance.workloads.language import gpt, megatron


@dataclass(frozen=True)
class Entry:
    workload: Workload
    device: str
    full: bool = False
    gib: tuple[float, float] = (0, math.inf)
    """The range of GPU memory that this size is for. Without one, it fits in 6 GiB."""


def _gemms(device: str, tokens: int, linear: Linear, full: bool = False) -> Iterator[Entry]:
    for role in ("fprop", "dgrad", "wgrad"):
        for precision in (BF16, DELAYED):
            name = f"gemm_{role}_{tokens}x{linear.width}x{linear.out}"
            yield Entry(Gemm(name, precision, role, tokens, linear), device, full)


def _modules(device: str, width: int, tokens: tuple[int, int]) -> Iterator[Entry]:
    specs: list[ModuleSpec] = [
        Linear(width, 4 * width),
        LayerNormLinear(width, 3 * width),
        LayerNormMLP(width, 4 * width),
        TransformerLayer(width, 4 * width, heads=width // 64),
    ]
    for norm in (Norm(width), Norm(width, "RMSNorm")):
        yield Entry(Pass(f"{norm.norm}_{width}", BF16, norm, tokens), device)
    for precision in (BF16, DELAYED, CURRENT):
        for spec in specs:
            name, full = f"{type(spec).__name__}_{width}", precision == CURRENT
            yield Entry(Pass(name, precision, spec, tokens), device, full)
            if isinstance(spec, LayerNormLinear | LayerNormMLP):
                yield Entry(Pass(name + UNFUSED, precision, spec, tokens, True), device, full)


def _block_recipes(device: str, width: int, tokens: tuple[int, int]) -> Iterator[Entry]:
    for precision in IN_BLOCKS:
        linear = Pass(f"Linear_{width}", precision, Linear(width, 4 * width), tokens)
        yield Entry(linear, device, full=device == "cpu")  # A CPU only emulates them.


def _sweep(device: str, sides: list[int]) -> Iterator[Entry]:
    for side in sides:
        for precision in (BF16, DELAYED):
            yield Entry(Pass(f"{SWEEP}{side}", precision, Linear(side, side), (side, 1)), device)


def _steps(
    device: str, size: gpt.Size, batch: int, gib: tuple[float, float] = (0, math.inf)
) -> Iterator[Entry]:
    for precision in (BF16, DELAYED, CURRENT):
        step = TrainingStep(f"{STEP}{size}_batch{batch}", precision, replace(size, batch=batch))
        yield Entry(step, device, full=size == gpt.LARGE or precision == CURRENT, gib=gib)


def _casts_and_generation(device: str, side: int, size: gpt.Size, batch: int) -> Iterator[Entry]:
    for precision in (DELAYED, CURRENT):
        yield Entry(Cast(f"cast_{side}x{side}", precision, side), device)
    for precision in (BF16, CURRENT):
        generation = Generation(f"generate_{size}", precision, replace(size, batch=batch))
        yield Entry(generation, device, full=device == "cpu")


# One layer of each model. DeepSeek-V3's has a quarter of its heads, and one GPU's share of experts.
# The learning rate is so low that the experts keep their tokens while they are timed.
_LAYER = replace(megatron.TRAINED, heads=32, channels=128, length=4096, batch=2, learning_rate=1e-7)
_LAYERS = {
    "llama": replace(_LAYER, width=4096, ffn=14336, groups=8),
    "moe": replace(_LAYER, width=7168, ffn=2048, experts=8),
}
_EXPERT_ROWS = (1024, 512, 2048, 768, 256, 1536, 1280, 768)


def _megatron() -> Iterator[Workload]:
    for setup in megatron.CONTROLS + megatron.PUBLISHED:
        # Published recipes recompute a few layers of many, and here there is only one.
        rest = setup.precision, _LAYERS[setup.block], replace(setup, recomputed=0)
        yield BlockStep(f"{STEP}{setup.block}", *rest)
        yield Update(f"update_{setup.block}", *rest)
    for block, size in _LAYERS.items():
        yield CoreAttention(f"attention_{block}", BF16, getattr(size, block).heads, size.length)
    for precision in (BF16, CURRENT, BLOCK_SCALING):
        yield GroupedGemm("grouped_gemm_8x7168x4096", precision, _EXPERT_ROWS, Linear(7168, 4096))


CATALOGUE = [
    *_gemms("cpu", 256, Linear(256, 512)),
    *_modules("cpu", 128, (64, 4)),
    *_block_recipes("cpu", 128, (64, 4)),
    *_sweep("cpu", [64, 128, 256]),
    *_steps("cpu", gpt.SMALL, batch=8),
    *_casts_and_generation("cpu", 512, gpt.SMALL, batch=1),
    # The feed-forward and attention projections of Llama 3 8B, and the former of Llama 3 70B.
    *_gemms("cuda", 8192, Linear(4096, 14336)),
    *_gemms("cuda", 8192, Linear(4096, 4096), full=True),
    *_gemms("cuda", 4096, Linear(8192, 28672), full=True),
    *_modules("cuda", 4096, (2048, 2)),
    *_block_recipes("cuda", 4096, (2048, 2)),
    *_sweep("cuda", [512, 1024, 2048, 3072, 4096, 6144, 8192]),
    *_steps("cuda", gpt.STANDARD, batch=32),
    *_steps("cuda", gpt.LARGE, batch=32, gib=(30, math.inf)),
    *_steps("cuda", gpt.LARGE, batch=4, gib=(9, 30)),
    *_casts_and_generation("cuda", 8192, gpt.STANDARD, batch=32),
    *(Entry(workload, "cuda", full=True, gib=(30, math.inf)) for workload in _megatron()),
]
