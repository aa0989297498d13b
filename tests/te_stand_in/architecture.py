"""How TE's kernels differ between GPUs and releases, as their CUDA sources say."""

from importlib import metadata

from simulated_gpu import devices
from simulated_gpu.cards import CARD, CARDS

CAPABILITY = (CARD or CARDS["h100"]).capability
RELEASE = tuple(map(int, metadata.version("transformer_engine").split(".")[:2]))

GEMM_TAKES_ANY_LAYOUT = CAPABILITY[0] in (10, 11)
KEEPS_TRANSPOSE = not GEMM_TAKES_ANY_LAYOUT if RELEASE >= (2, 3) else CAPABILITY < (10, 0)
# Before, a cast fills the copies that its output has, whatever the quantizer asks for.
CAST_SETS_USAGE = RELEASE >= (2, 7)
IS_SM120 = CAPABILITY[0] == 12
SM120_SHARED_MEMORY = 101376


def refuse_launch(function):
    """TE reports a launch that asks for too much shared memory, and leaves CUDA's error set."""
    devices.leave_error("invalid argument")
    raise RuntimeError(f"in function {function}: CUDA Error: invalid argument")
