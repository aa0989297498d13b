"""The one place that decides what a machine can run. No decision looks at a GPU's name."""

import re
from collections.abc import Callable, Collection
from functools import partial

from packaging.version import Version

from te_conformance.machine.description import Machine
from te_conformance.spec import BLOCK_RECIPES

BF16_CAPABILITY = (8, 0)
FP8_CAPABILITY = (8, 9)
SUPPORTED = {"torch": ((2, 7), (2, 16)), "TE": ((2, 1), (2, 21))}


def _no_gpu(machine: Machine) -> str | None:
    if not machine.gpu:
        return "this run is on the CPU"
    return "this GPU is simulated" if machine.gpu.simulated else None


def _no_te(machine: Machine) -> str | None:
    if machine.te.import_error:
        return "Transformer Engine is installed but does not import"
    if machine.te.version is None:
        return "Transformer Engine is not installed"
    if not machine.gpu and not machine.te.simulated:
        return "Transformer Engine needs a GPU"
    return None


def _no_bf16(machine: Machine) -> str | None:
    return _too_old(machine, "BF16", BF16_CAPABILITY)


def _no_fp8(machine: Machine) -> str | None:
    if not machine.gpu:
        return "a CPU has no FP8 tensor cores"
    return _no_fp8_gemm(machine, on_te=True) or _no_gpu(machine)


def _no_fp8_gemm(machine: Machine, on_te: bool) -> str | None:
    """A CPU emulates FP8 GEMMs; a GPU needs FP8 tensor cores."""
    if not (machine.gpu or on_te or machine.cpu_emulates_fp8):
        return f"torch {machine.torch} has no FP8 GEMM for a CPU"
    refusal = on_te and machine.te.fp8_refusal
    return _too_old(machine, "FP8", FP8_CAPABILITY) or (f"TE says: {refusal}" if refusal else None)


def _no_recipe_kernels(recipe: str, machine: Machine) -> str | None:
    """Why a block recipe has no kernels here. The `torch` target can still emulate it."""
    refusal = machine.te.recipe_refusals.get(recipe)
    too_old = _too_old(machine, recipe, BLOCK_RECIPES[recipe].capability)
    return too_old or (f"TE says: {refusal}" if refusal else None)


def _no_recipe(recipe: str, machine: Machine) -> str | None:
    return _no_fp8(machine) or _no_recipe_kernels(recipe, machine)


def _no_ranks(machine: Machine) -> str | None:
    if machine.gpu_count == 1:
        return "NCCL needs two GPUs for two ranks"
    if machine.gpu and machine.gpu.exclusive and machine.gpu_count == 2:
        return "in exclusive-process mode, two ranks need two GPUs beside the one that pytest holds"
    return None


def _too_old(machine: Machine, what: str, needed: tuple[int, int]) -> str | None:
    if machine.gpu and machine.gpu.capability < needed:
        has = dotted(machine.gpu.capability)
        return f"{what} needs compute capability {dotted(needed)}, and this GPU has {has}"
    return None


WHY_NOT: dict[str, Callable[[Machine], str | None]] = {
    "gpu": _no_gpu,
    "te": _no_te,
    "bf16": _no_bf16,
    "fp8": _no_fp8,
    **{recipe: partial(_no_recipe, recipe) for recipe in BLOCK_RECIPES},
}
"""For each capability, the reason that a machine lacks it."""


def skip_reason(machine: Machine, markers: Collection[str]) -> str | None:
    """Why a check with these markers cannot run."""
    recipes = [recipe for recipe in BLOCK_RECIPES if recipe in markers]
    reasons = (
        "te" in markers and _no_te(machine),
        "gpu" in markers and not machine.gpu and _no_gpu(machine),
        "quantized" in markers and _no_fp8_gemm(machine, on_te="te" in markers),
        "distributed" in markers and _no_ranks(machine),
        "bf16" in markers and _no_bf16(machine),
        *("te" in markers and _no_recipe_kernels(r, machine) for r in recipes),
    )
    return next((reason for reason in reasons if isinstance(reason, str)), None)


def release(version: str) -> tuple[int, ...]:
    """Major and minor, so that NGC's `2.7.0a0+79aa17489c.nv25.4` counts as 2.7."""
    return Version(re.split(r"[+ ]", version)[0]).release[:2]


def notices(machine: Machine) -> list[str]:
    found = {"torch": machine.torch, "TE": machine.te.version}
    return [
        f"{name} {version} is {'older' if release(version) < oldest else 'newer'} than the "
        f"releases this suite knows ({dotted(oldest)} to {dotted(newest)})"
        for name, (oldest, newest) in SUPPORTED.items()
        if (version := found[name]) and not oldest <= release(version) <= newest
    ]


def dotted(numbers: tuple[int, ...]) -> str:
    return ".".join(map(str, numbers))
