"""What the error of a broken install most likely means."""

import re

_REINSTALL = (
    "uninstall every transformer-engine package, then run "
    "`pip install --no-build-isolation 'transformer-engine[pytorch]'`"
)

# The first match wins, so the specific patterns come first.
_CAUSES = {
    r"undefined symbol: cublas": "the cuBLAS that is loaded is older than this TE needs; "
    "upgrade nvidia-cublas or install an older TE",
    r"undefined symbol": "TE's extension was built for another torch; rebuild it against this one "
    "with --no-build-isolation, and never replace torch in an NGC image",
    r"meta package": f"only TE's empty meta package is installed; {_REINSTALL}",
    r"version mismatch": f"TE's three packages differ in version; {_REINSTALL}",
    r"libnccl": "NCCL is not loaded; import a CUDA build of torch before TE",
    r"libcuda\.so": "no NVIDIA driver is visible; start the container with GPU access",
    r"Multiple libcudart": "two CUDA major versions are visible; hide one from the loader",
    r"cudnn|nvrtc|curand|cublas|cudart": "the loader does not find a usable CUDA library; "
    "check CUDNN_PATH, CUDA_HOME and LD_LIBRARY_PATH",
    r"shared object file|StopIteration": f"a compiled part of TE is missing; {_REINSTALL}",
    r"No module named": "a Python package that TE needs is missing; install it",
}


def likely_cause(error: str) -> str:
    matches = (cause for pattern, cause in _CAUSES.items() if re.search(pattern, error, re.I))
    return next(matches, f"unknown; {_REINSTALL}")
