"""Enforces `--require` and `--target`: on the machine before a run, on its results after."""

from collections.abc import Collection, Mapping, Sequence

from te_conformance.machine.capabilities import WHY_NOT
from te_conformance.machine.description import Machine
from te_conformance.machine.install_failures import likely_cause
from te_conformance.spec import BLOCK_RECIPES


def refusal(
    machine: Machine, targets: Mapping[str, str | None], required: Collection[str]
) -> str | None:
    """Why the run must not start. `targets` maps each requested one to why it is unavailable."""
    if machine.unusable_gpu:
        return (
            f"this machine has a GPU, but torch cannot use it: {machine.unusable_gpu}\n"
            "To test the CPU on purpose, pass --cpu."
        )
    if machine.te.import_error and (not targets or "te" in [*targets, *required]):
        return (
            f"Transformer Engine is installed but does not import: {machine.te.import_error}\n"
            f"Likely cause: {likely_cause(machine.te.import_error, machine.cuda)}.\n"
            "To test without it, pass --target torch."
        )
    reasons = {f"--target {name}": why for name, why in targets.items()} | {
        f"--require {name}": why_not(machine)
        for name, why_not in WHY_NOT.items()
        if name in required
    }
    return "; ".join(f"{option}: {why}" for option, why in reasons.items() if why) or None


def shown_by(target: str, markers: Collection[str], emulated: bool) -> list[str]:
    """The target and the requirements that a passing check with these markers satisfies."""
    shown = {target, "gpu"} | ({"bf16"} & set(markers))
    if "quantized" in markers and not emulated:
        shown |= {"fp8"} | (BLOCK_RECIPES.keys() & markers)
    return sorted(shown)


def unmet(
    targets: Collection[str], required: Collection[str], passed: Sequence[Collection[str]]
) -> list[str]:
    """`passed` has `shown_by` of each passing check. With `--require te`, only TE checks count."""
    on = {"te"} & set(required)
    wanted = {f"--target {name}": {name} for name in targets} | {
        f"--require {name}": {name, *on} for name in required if name in WHY_NOT
    }
    return [
        f"{option} is not met: no such check passed{' on te' * (len(needs) > 1)}"
        for option, needs in wanted.items()
        if not any(needs <= set(shown) for shown in passed)
    ]
