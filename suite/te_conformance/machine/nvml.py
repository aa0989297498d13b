"""Read-only NVML queries. A failed or unsupported query gives None, never zero."""

from collections.abc import Callable
from typing import Any

import pynvml

# A desktop or a browser holds a few hundred MiB. A job that also renders holds more.
DESKTOP_BYTES = 2**30


def ask(query: Callable[..., Any], *args: object) -> Any:
    try:
        return query(*args)
    except pynvml.NVMLError:
        return None


def jobs(handle: Any) -> int | None:
    """How many processes compute on a GPU. A desktop's, which nvidia-smi calls "C+G", do not."""
    computing = ask(pynvml.nvmlDeviceGetComputeRunningProcesses, handle)
    if computing is None:
        return None
    drawing = ask(pynvml.nvmlDeviceGetGraphicsRunningProcesses, handle) or []
    desktop = {p.pid for p in drawing if (p.usedGpuMemory or 0) < DESKTOP_BYTES}
    return sum(not (desktop and process.pid in desktop) for process in computing)


def driver_version() -> str | None:
    ask(pynvml.nvmlInit)
    return ask(pynvml.nvmlSystemGetDriverVersion)


def driver_cuda() -> str | None:
    """The newest CUDA version that the driver supports."""
    number = ask(pynvml.nvmlSystemGetCudaDriverVersion)
    return f"{number // 1000}.{number % 1000 // 10}" if number else None


def sees_gpu() -> bool:
    ask(pynvml.nvmlInit)
    return bool(ask(pynvml.nvmlDeviceGetCount))


def broken_driver() -> str | None:
    """The error of a loaded but unusable driver, as after an upgrade without a reboot."""
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError as error:
        absent = (pynvml.NVML_ERROR_LIBRARY_NOT_FOUND, pynvml.NVML_ERROR_DRIVER_NOT_LOADED)
        return None if error.value in absent else f"NVML does not start: {error}"
    return None
