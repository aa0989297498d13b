"""The dense tensor-core rate that a GPU cannot exceed."""

from te_conformance.machine.description import Gpu

# Dense BF16 operations per clock and SM; each halving of the bits doubles them. Each
# reproduces the data sheet of the card beside it. Some cards of an architecture are held to
# less, GeForce and H20 among them.
_BF16_PER_CLOCK = {
    (8, 0): 2048,  # A100: 108 SMs at 1.41 GHz, 312 TFLOP/s.
    (8, 6): 1024,  # A40: 84 SMs at 1.74 GHz, 150 TFLOP/s.
    (8, 9): 1024,  # L4: 58 SMs at 2.04 GHz, 121 TFLOP/s.
    (9, 0): 4096,  # H100 SXM: 132 SMs at 1.83 GHz, 989 TFLOP/s.
    (10, 0): 8192,  # B200: 148 SMs at 1.86 GHz, 2250 TFLOP/s.
}


def dense_peak(gpu: Gpu, max_clock_mhz: int | None, bits: int) -> float | None:
    """In FLOP/s at the card's highest clock, or None where that is not known."""
    per_clock = _BF16_PER_CLOCK.get(gpu.capability)
    if per_clock is None or not max_clock_mhz:
        return None
    return per_clock * 16 / bits * gpu.multiprocessors * max_clock_mhz * 1e6
