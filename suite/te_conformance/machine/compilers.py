"""Smoke tests of the run-time compilers. Each returns a description, or raises."""

import os
import shutil
import sysconfig
import tempfile
from pathlib import Path

from te_conformance import processes

COMPILE_SECONDS = 120


def try_c() -> str:
    """Compiles a Python extension, finding the compiler and headers as Triton does."""
    compiler = os.getenv("CC") or shutil.which("gcc") or shutil.which("clang")
    if not (compiler and shutil.which(compiler)):
        raise RuntimeError(f"no C compiler: found no {compiler or 'gcc or clang'}")
    # Not the default scheme: Debian's names a folder under /usr/local.
    headers = sysconfig.get_path("include", "posix_prefix")
    with tempfile.TemporaryDirectory() as folder:
        source = Path(folder, "trial.c")
        source.write_text("#include <Python.h>\n")
        options = ["-shared", "-fPIC", f"-I{headers}", "-o", f"{folder}/trial.so"]
        built = processes.run([compiler, str(source), *options], COMPILE_SECONDS)
    if built.status != 0:
        raise RuntimeError(f"the C compiler failed: {compiler}: {built.output.strip()}")
    return f"{compiler}, with Python's headers"


def try_triton() -> str:
    import torch
    import triton

    from te_conformance.machine.triton_kernel import double

    x = torch.arange(128.0, device="cuda")
    y = torch.zeros_like(x)
    double[(1,)](x, y, 128)
    if not torch.equal(y, 2 * x):
        raise RuntimeError("a Triton kernel gave a wrong result")
    return f"{triton.__version__}, runs a kernel"


def try_inductor() -> str:
    import torch

    x = torch.arange(128.0, device="cuda")
    if not torch.equal(torch.compile(lambda x: 2 * x + 1)(x), 2 * x + 1):
        raise RuntimeError("a compiled function gave a wrong result")
    return "runs a function"
