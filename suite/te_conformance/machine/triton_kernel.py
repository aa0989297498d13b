"""A Triton test kernel. In its own module because Triton is optional and needs global names."""

import triton
import triton.language as tl


@triton.jit  # type: ignore[untyped-decorator]
def double(source: tl.tensor, result: tl.tensor, size: tl.constexpr) -> None:
    offsets = tl.arange(0, size)
    tl.store(result + offsets, 2 * tl.load(source + offsets))
