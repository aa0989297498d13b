"""splitting an MXFP8 tensor along its rows takes the list of its scales for one tensor, and
raises.
"""

import sys

import transformer_engine.pytorch as te
from transformer_engine.common import recipe

workaround = "--workaround" in sys.argv
with te.quantized_model_init(recipe=recipe.MXFP8BlockScaling()):
    weight = te.Linear(128, 256).weight.detach()
try:
    (weight.dequantize() if workaround else weight).chunk(2)
except AttributeError as error:
    if "'list' object" not in str(error):
        raise
    print(f"expected two halves, got {error!r}")
    sys.exit("BUG")
print("expected two halves, and nothing raised")
