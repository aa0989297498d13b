"""Kernels on more than 2^31 elements, where an index of 32 bits wraps around.

The input repeats one tile of tokens, so the last tile of each result must equal the first.
"""

from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor

from te_conformance.judge.measure import Measure
from te_conformance.spec import Precision
from te_conformance.targets.base import Parts
from te_conformance.workloads.grid.blocks import gaussian

TILE, WIDTH = 256, 2048
TILES = 2**31 // (TILE * WIDTH) + 2
# A kernel may round a last bit differently from tile to tile. A wrapped index is off by the norm.
LAST_BITS = 2.0**-6

Kernels = Callable[[Parts, dict[str, Any]], Callable[[Tensor], Tensor]]


def _operation(name: str, *sizes: int) -> Kernels:
    return lambda target, place: getattr(target.part("ops"), name)(*sizes, **place if sizes else {})


def _linear(target: Parts, place: dict[str, Any]) -> Callable[[Tensor], Tensor]:
    return target.part("Linear")(WIDTH, WIDTH, params_dtype=place["dtype"], device=place["device"])


def _rope(target: Parts, place: dict[str, Any]) -> Callable[[Tensor], Tensor]:
    angles = gaussian((TILE, 1, 1, 64), 0).tile(2).to(place["device"])
    rotate = target.part("apply_rotary_pos_emb")
    return lambda x: rotate(x.view(len(x), TILE, -1, 128), angles, "bshd", fused=True).view_as(x)


FAMILIES: dict[str, Kernels] = {
    "casts_and_gemms": _linear,
    "LayerNorm": _operation("LayerNorm", WIDTH),
    "RMSNorm": _operation("RMSNorm", WIDTH),
    "activation": _operation("GELU"),
    "gated_activation": _operation("SwiGLU"),
    "rope": _rope,
}


def judge(
    target: Parts, family: str, precision: Precision, tiles: int, seed: int
) -> Iterator[Measure]:
    def repeated(width: int, seed: int) -> Tensor:
        return gaussian((TILE, width), seed).to(target.device, precision.dtype).repeat(tiles, 1, 1)

    run = FAMILIES[family](target, {"device": target.device, "dtype": precision.dtype})
    x = repeated(WIDTH, seed).requires_grad_()
    with target.autocast(precision.recipe):
        y = run(x)
    y.backward(repeated(y.shape[-1], seed + 1))
    assert x.grad is not None
    for name, result in {"output": y.detach(), "grad(input)": x.grad}.items():
        first, last = result[0].float(), result[-1].float()
        distance = ((last - first).norm() / first.norm()).item()
        why = "they are computed from the same tokens"
        yield Measure(
            f"{name}, distance of the last tile from the first", distance, why, high=LAST_BITS
        )
