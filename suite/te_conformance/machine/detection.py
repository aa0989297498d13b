"""Describes this machine."""

import os
import platform
import re
from importlib import metadata
from pathlib import Path

import torch

from te_conformance.machine import nvml
from te_conformance.machine.description import Gpu, Machine
from te_conformance.machine.telemetry import Card


def detect(cpu_only: bool = False) -> Machine:
    """Detects everything except TE, which only `targets.te` may import."""
    gpu, unusable = (None, None) if cpu_only else _find_gpu()
    return Machine(
        cpu=_cpu_name(),
        python=platform.python_version(),
        torch=str(torch.__version__),
        gpu=gpu,
        gpu_count=torch.cuda.device_count() if gpu else 0,
        unusable_gpu=unusable,
        cpu_emulates_fp8=torch._C._dispatch_has_kernel_for_dispatch_key("aten::_scaled_mm", "CPU"),
        driver=nvml.driver_version(),
        cuda=torch.version.cuda,
        torchao=next((found.version for found in metadata.distributions(name="torchao")), None),
        flags=_flags(),
    )


def cuda_error() -> str | None:
    """The error from launching a test kernel, if any. Fatal CUDA errors are sticky."""
    # Try twice: a TE exception can leave a non-sticky error, which the next launch clears.
    return _launch_error() and _launch_error()


def _launch_error() -> str | None:
    try:
        _launch_a_kernel()
    except Exception as error:  # torch raises several types, none of them documented.
        return str(error).strip().partition("\n")[0]
    return None


def _find_gpu() -> tuple[Gpu | None, str | None]:
    if not torch.cuda.is_available() and not nvml.sees_gpu():
        return None, nvml.broken_driver()
    if torch.version.cuda is None:
        return None, f"torch {torch.__version__} was built without CUDA"
    if error := cuda_error():
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        return None, error + ("" if visible is None else f" (CUDA_VISIBLE_DEVICES is {visible!r})")
    found = torch.cuda.get_device_properties(torch.cuda.current_device())
    # For a MIG slice, CUDA may give the UUID of the whole board.
    named = re.match(r"MIG-([0-9a-f-]{36})", os.environ.get("CUDA_VISIBLE_DEVICES", ""))
    uuid = named[1] if named else str(found.uuid)
    gpu = Gpu(
        name=found.name,
        capability=(found.major, found.minor),
        memory=found.total_memory,
        multiprocessors=found.multi_processor_count,
        uuid=uuid,
        exclusive=Card(uuid).is_exclusive(),
        simulated=getattr(torch.cuda, "SIMULATED", False),
    )
    return gpu, None


def _launch_a_kernel() -> None:
    """`is_available` is also true for a torch that has no kernels for this GPU."""
    x = torch.ones(1, device="cuda", requires_grad=True)
    x.mul(2).backward()  # CUDA's last error is per thread, and autograd has its own thread.
    x.item()


def _cpu_name() -> str:
    info = Path("/proc/cpuinfo")
    named = info.exists() and re.search(r"^model name\s*: (.+)$", info.read_text(), re.MULTILINE)
    return named[1].strip() if named else platform.machine()


def _flags() -> dict[str, str]:
    switches = {
        "TF32": torch.backends.cuda.matmul.allow_tf32,
        "deterministic": torch.are_deterministic_algorithms_enabled(),
    }
    prefixes = ("NVTE_", "NVIDIA_TF32_", "TORCH_ALLOW_TF32_", "CUBLAS_WORKSPACE_")
    return {name: "on" if value else "off" for name, value in switches.items()} | {
        name: value for name, value in sorted(os.environ.items()) if name.startswith(prefixes)
    }
