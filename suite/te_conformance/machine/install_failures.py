"""Maps installation error messages to likely causes and fixes."""

import re

_REINSTALL = (
    "uninstall every transformer-engine package, then run "
    "`pip install --no-build-isolation 'transformer-engine[pytorch]'`"
)
_NOT_FOUND = r"'?:? (No such file|file not found)"  # gcc's and clang's wording.
_LOADER = "check CUDNN_PATH, CUDA_HOME and LD_LIBRARY_PATH"
# These libraries carry CUDA's major version in their names; cuDNN and cuRAND do not.
_MISSING_CUDA_LIBRARY = r"lib(?:cublas|cublasLt|cudart|nvrtc)\.so\.(\d+)[.\d]*: cannot open"

# The first match wins, so the specific patterns come first.
_CAUSES = {
    rf"Python\.h{_NOT_FOUND}|find Python\.h": "Python's headers are missing; install them "
    "(python3-dev on Debian and Ubuntu)",
    r"find C compiler|no C compiler": "Triton, and so torch.compile on a GPU, needs a C compiler; "
    "install gcc, or set CC",
    r"C compiler failed": "the C compiler does not build a Python extension; check CC, and install "
    "build-essential on Debian and Ubuntu",
    r"No working C\+\+ compiler|InvalidCxxCompiler": "torch.compile needs a C++ compiler here; "
    "install g++, or set CXX",
    r"working triton installation|No module named 'triton": "Triton is missing or does not fit "
    "this torch; install the release that torch requires",
    r"libcuda\.so cannot found|cannot find -l:?(lib)?cuda\b": "Triton does not find the driver's "
    "library; set TRITON_LIBCUDA_PATH to the folder of libcuda.so.1",
    # Triton's exception has the compiler's command, but not its output.
    r"(cuda_utils|__triton_launcher).*non-zero exit": "the C compiler failed on Triton's launcher; "
    "install Python's headers (python3-dev on Debian and Ubuntu), and check CC",
    rf"cudnn\.h{_NOT_FOUND}": "the compiler does not see cuDNN's headers; set CUDNN_PATH and add "
    "its include folder to CPLUS_INCLUDE_PATH",
    rf"cuda_runtime(_api)?\.h{_NOT_FOUND}": "the compiler does not see CUDA's headers; install the "
    "toolkit for torch's CUDA and set CUDA_HOME",
    r"running CMake|find nvcc|CMAKE_CXX_COMPILER": "the build lacks a toolkit, a compiler or "
    "memory; set CUDA_PATH, CXX and MAX_JOBS=1",
    r"find cuda_runtime\.h": "kernels that compile at run time need CUDA's headers; set "
    "NVTE_CUDA_INCLUDE_DIR to their folder, and leave NVRTC on: from TE 2.18 on, norms need it",
    r"NVRTC is disabled|NVRTC support is not enabled|NVTE_DISABLE_NVRTC=0": "from 2.18 on, TE "
    "compiles its norms and fused softmax at run time; unset NVTE_DISABLE_NVRTC",
    r"NVRTC_ERROR_COMPILATION|between NVRTC and CUDA headers": "a kernel did not compile at run "
    "time; set NVTE_CUDA_INCLUDE_DIR to headers of the same CUDA release as NVRTC",
    r"no kernel image": "torch or TE has no kernels for this GPU; install a build that has, or "
    "build TE with this GPU in NVTE_CUDA_ARCHS",
    r"driver version is insufficient|unsupported toolchain": "the driver is too old for the CUDA "
    "that torch or TE was built for; upgrade the driver",
    r"CUDA.{0,10}out of memory|STATUS_ALLOC_FAILED": "the GPU's memory is full; see in nvidia-smi "
    "what holds it",
    r"undefined symbol: cublas": "the cuBLAS that is loaded is older than this TE needs; "
    "upgrade nvidia-cublas or install an older TE",
    r"undefined symbol: (cu|__nvJitLink|nvrtc|nccl)": "a CUDA library that is loaded is older than "
    f"torch or TE needs; upgrade the one that the symbol names, and {_LOADER}",
    r"undefined symbol: nvte_": f"TE's extension and core are of different builds; {_REINSTALL}",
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
    r"cuBLAS Error|cuDNN Error|CU(BLAS|DNN)_STATUS_": "the library loads, but refuses the call; "
    "check that the release loaded supports this GPU and this TE",
    r"cudnn|nvrtc|curand|cublas|cudart": "the loader does not find a usable CUDA library; "
    + _LOADER,
    r"shared object file|StopIteration": f"a compiled part of TE is missing; {_REINSTALL}",
    r"No module named": "a Python package that TE needs is missing; install it",
}


def likely_cause(error: str, torch_cuda: str | None = None, core_cuda: str | None = None) -> str:
    """The CUDA versions, where known, are those of torch's build and of TE's core package."""
    if missing := re.search(_MISSING_CUDA_LIBRARY, error):
        return _why_missing(missing[1], torch_cuda, core_cuda)
    matches = (cause for pattern, cause in _CAUSES.items() if re.search(pattern, error, re.I))
    return next(matches, "not a known failure; reinstall the package that the error names")


def cuda_mismatch(te_cuda: str | None, torch_cuda: str | None) -> str | None:
    """The advice for a TE and a torch that were built for different major versions of CUDA."""
    major = torch_cuda and torch_cuda.partition(".")[0]
    if not (te_cuda and major) or te_cuda == major:
        return None
    # A cached wheel of the extension would ask for the same core again.
    return (
        f"TE was built for CUDA {te_cuda} and torch for CUDA {major}; uninstall every "
        "transformer-engine package, then run `pip install --no-build-isolation --no-cache-dir "
        "'transformer-engine[pytorch]>=2.9'`, which takes the core for torch's CUDA"
    )


def _why_missing(wanted: str, torch_cuda: str | None, core_cuda: str | None) -> str:
    if core_cuda and core_cuda != wanted:
        return (
            f"transformer-engine-cu{core_cuda} is installed, but this TE asks for CUDA {wanted}'s "
            "libraries; install another release of TE, or build it from source with torch's CUDA"
        )
    if mismatch := cuda_mismatch(wanted, torch_cuda):
        return mismatch
    cause = f"the loader does not find CUDA {wanted}'s libraries; {_LOADER}"
    if torch_cuda:
        return cause
    return f"TE and torch must both be built for CUDA {wanted}; if they are, {cause}"
