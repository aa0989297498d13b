"""What checks of TE's Triton kernels need of the machine."""

from functools import cache

import pytest

from te_conformance.machine import compilers
from te_conformance.machine.description import Machine


def skip_without_a_compiler(machine: Machine) -> None:
    """Triton builds its launcher in C. A missing compiler says nothing about the GPU or TE."""
    if not machine.te.simulated and (problem := _compiler_problem()):
        pytest.skip(f"TE's Triton kernels cannot run: {problem}; see `te-conformance doctor`")


@cache
def _compiler_problem() -> str | None:
    try:
        compilers.try_c()
    except RuntimeError as error:
        return str(error).splitlines()[0]
    return None
