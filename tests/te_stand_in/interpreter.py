"""Importing this makes TE's own Triton kernels run in Triton's interpreter.

That tests their formulas and indices. It cannot show a race, or a fault of Triton's compiler.
"""

import gc
from dataclasses import replace
from functools import cache
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import triton
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.interpreter import TensorHandle
from triton.runtime.interpreter import interpreter_builder as builder

from simulated_gpu import devices
from simulated_gpu.cards import CARD

_cast, _binary, _autotune = builder.cast_impl, builder.binary_op, triton.autotune
_patch_language = interpreter._patch_lang
_interpreted = cache(interpreter.InterpretedFunction)


def _widened(x):
    if not x.dtype.scalar.is_bf16():
        return x
    return TensorHandle(x.data.view(ml_dtypes.bfloat16).astype(np.float32), tl.float32)


def _rounded(x):
    return TensorHandle(x.data.astype(ml_dtypes.bfloat16).view(np.uint16), tl.bfloat16)


def _cast_to_nearest(x, to):
    return _rounded(_widened(x)) if to.scalar.is_bf16() else _cast(_widened(x), to)


def _binary_on_values(x, y, operation):
    if not x.dtype.scalar.is_bf16():
        return _binary(x, y, operation)
    result = _binary(_widened(x), _widened(y), operation)
    return result if result.data.dtype == bool else _rounded(result)


def _middle_configuration(configs, *args, **kwargs):
    """A GPU takes the fastest. This one is small enough to give a wide row several blocks."""
    return _autotune([configs[len(configs) // 2]], *args, **kwargs)


@cache
def _patch_language_for_good():
    """Triton patches its language anew at every call, which is most of a small kernel's time."""
    _patch_language(SimpleNamespace(__globals__={"tl": tl, "core": tl.core}))
    return SimpleNamespace(restore=lambda: None)


def _leaving_no_cycles(launch):
    """The interpreter's reference cycles hold a kernel's tensors, and would count as TE's bytes."""

    def call(*args, **kwargs):
        launch(*args, **kwargs)
        if not gc.isenabled():
            gc.collect(0)

    return call


triton.knobs.runtime.interpret = True  # TRITON_INTERPRET=1
triton.autotune = _middle_configuration
# torch has loaded Triton's own functions already, as kernels to compile.
triton.JITFunction.__call__ = lambda self, *args, **kwargs: _interpreted(self.fn)(*args, **kwargs)
interpreter._patch_lang = lambda kernel: _patch_language_for_good()
# The interpreter keeps BF16 as integers. Unlike a GPU it truncates to them, and computes on them.
builder.cast_impl, builder.binary_op = _cast_to_nearest, _binary_on_values
builder.options = replace(builder.options, sanitize_overflow=False)  # Compiled, integers wrap.
interpreter.GridExecutor.__call__ = _leaving_no_cycles(interpreter.GridExecutor.__call__)
if CARD:
    interpreter.GridExecutor.__call__ = devices.kernel(interpreter.GridExecutor.__call__)
