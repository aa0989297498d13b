"""Gain errors of a chosen size, for finding the smallest that each module's checks catch."""

import os

from faults.fault import wrap

SIZES = [0.0005, 0.001, 0.002, 0.003, 0.005, 0.01, 0.02]
PLACES = ["forward", "weight gradient"]
MODULES = {
    "gemm": ["Linear", "LayerNormLinear", "LayerNormMLP", "TransformerLayer"],
    "norm": ["LayerNorm", "RMSNorm"],
}


def plant():
    """The gain goes in before a kernel's result is rounded, as a wrong scale would."""
    kernel, place, size = os.environ["GAIN"].split(",")
    forward, wgrad = (1 + float(size) * (place == name) for name in PLACES)

    def in_gemm(product, A, transa, B, transb, fast):
        return product(A, transa, B, transb, fast) * (forward if transa else wgrad if transb else 1)

    if kernel == "gemm":
        wrap("te_stand_in.gemm:product", in_gemm)
    else:
        wrap("te_stand_in.norms:inverse_spread", lambda spread, *args: spread(*args) * forward)
        wrap("te_stand_in.casts:column_sums", lambda sums, x, dtype: sums(x * wgrad, dtype))
