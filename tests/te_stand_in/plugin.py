"""Importing this, as `pytest -p te_stand_in.plugin` does, installs the stand-in."""

import importlib.util
import os
import sys
from importlib import import_module
from pathlib import Path

import torch

from simulated_gpu import nccl
from te_stand_in import extension, grouped, importer

os.environ.update(
    NVTE_PROJECT_BUILDING="1",  # TE's own switch for not loading its core library.
    NVTE_UnfusedDPA_Emulate_FP8="1",
)
os.environ.setdefault("NVTE_TORCH_COMPILE", "0")  # Compiling for a CPU takes minutes.
torch.jit.script = lambda function: function  # TE falls back to it then.
nccl.install()
_sources = Path(importlib.util.find_spec("transformer_engine").origin).parent
sys.modules[extension.NAME] = extension.create(_sources)
sys.meta_path.insert(0, importer.Finder())


def pytest_configure():
    """Hypothesis parses each source outside site-packages for constants, and that would be TE."""
    import_module("hypothesis.internal.conjecture.providers").is_local_module_file = lambda _: False


def pytest_terminal_summary(terminalreporter):
    if os.getenv("SIMULATED_GAPS"):
        lacking = ", ".join(extension.lacking(_sources)) or "none"
        terminalreporter.line(f"This TE's compiled functions that the stand-in lacks: {lacking}")
    if grouped.LAUNCHES:
        counts = ", ".join(f"{count} of {kind}" for kind, count in sorted(grouped.LAUNCHES.items()))
        terminalreporter.line(f"GEMMs of grouped tensors: {counts}")
