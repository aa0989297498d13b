"""In a file of its own, because Triton may be missing and looks names up in a module's globals."""

import triton
import triton.language as tl


@triton.jit  # type: ignore[untyped-decorator]
def double(source: tl.tensor, result: tl.tensor, size: tl.constexpr) -> None:
    offsets = tl.arange(0, size)
    tl.store(result + offsets, 2 * tl.load(source + offsets))
