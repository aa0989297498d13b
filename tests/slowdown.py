"""A plugin that makes `torch._scaled_mm` do SLOWDOWN times its work."""

import os

import torch

_scaled_mm, _factor = torch._scaled_mm, float(os.environ["SLOWDOWN"])


def _slow(a, *args, **options):
    for _ in range(int(_factor) - 1):
        _scaled_mm(a, *args, **options)
    if rows := round(len(a) * (_factor % 1)):
        _scaled_mm(a[:rows], *args, **options)
    return _scaled_mm(a, *args, **options)


torch._scaled_mm = _slow
