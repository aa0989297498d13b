"""te.ops.Quantize cannot be built inside quantized_model_init."""

import sys

import transformer_engine.pytorch as te
from transformer_engine.common import recipe

workaround = "--workaround" in sys.argv
try:
    with te.fp8_model_init(enabled=not workaround, recipe=recipe.DelayedScaling()):
        te.ops.Quantize()
except AttributeError as error:
    if "_quantize_forward" not in str(error):
        raise
    print(f"expected an operation, got {error!r}")
    sys.exit("BUG")
print("expected an operation, and nothing raised")
