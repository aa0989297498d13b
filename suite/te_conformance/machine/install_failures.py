"""What the error of a broken install most likely means."""

import re

_REINSTALL = (
    "uninstall every transformer-engine package, then run "
    "`pip install --no-build-isolation 'transformer-engine[pytorch]'`"
)

# The first match wins, so the specific patterns come first.
_CAUSES = {
    r"cudnn\.h": "the compiler does not see cuDNN's headers; set CUDNN_PATH and add its include "
    "folder to CPLUS_INCLUDE_PATH",
    r"running CMake|find nvcc|CMAKE_CXX_COMPILER": "the build lacks a toolkit, a compiler or "
    "memory; set CUDA_PATH, CXX and MAX_JOBS=1",
    r"cuda_runtime\.h": "kernels that compile at run time need CUDA's headers; set "
    "NVTE_CUDA_INCLUDE_DIR, or NVTE_DISABLE_NVRTC=1",
    r"undefined symbol: cublas": "the cuBLAS that is loaded is older than this TE needs; "
    "upgrade nvidia-cublas or install an older TE",
    r"undefined symbol": "TE's extension was built for another torch; rebuild it against this one "
    "with --no-build-isolation, and never replace torch in an NGC image",
    r"meta package": f"only TE's empty meta package is installed; {_REINSTALL}",
    r"version mismatch": f"TE's three packages differ in version; {_REINSTALL}",
    r"SUBLIBRARY_LOADING_FAILED": "the system's cuDNN and pip's are mixed; build and run with one",
    r"Multiple libcudart": "two CUDA major versions are visible; hide one from the loader",
    r"compute capability \S+ or higher|not supported on \S+ architectures": "this GPU lacks the "
    "recipe; choose another recipe or GPU",
    r"Refusing to load pickled": "TE refuses delayed-scaling checkpoints unless "
    "NVTE_ALLOW_UNSAFE_PICKLE_EXTRA_STATE=1; set it only for files that you trust",
    r"libnccl": "NCCL is not loaded; import a CUDA build of torch before TE",
    r"libcuda\.so": "no NVIDIA driver is visible; start the container with GPU access",
    r"cudnn|nvrtc|curand|cublas|cudart": "the loader does not find a usable CUDA library; "
    "check CUDNN_PATH, CUDA_HOME and LD_LIBRARY_PATH",
    r"shared object file|StopIteration": f"a compiled part of TE is missing; {_REINSTALL}",
    r"No module named": "a Python package that TE needs is missing; install it",
}


def likely_cause(error: str) -> str:
    matches = (cause for pattern, cause in _CAUSES.items() if re.search(pattern, error, re.I))
    return next(matches, "not a known failure; reinstall the package that the error names")
