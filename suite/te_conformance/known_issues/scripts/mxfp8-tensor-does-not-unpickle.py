"""A pickled MXFP8 tensor cannot be loaded, for lack of its shape."""

import pickle
import sys

import transformer_engine.pytorch as te
from transformer_engine.common import recipe

workaround = "--workaround" in sys.argv
with te.fp8_model_init(recipe=recipe.MXFP8BlockScaling()):
    weight = te.Linear(32, 32).weight.detach()
saved = pickle.dumps(weight.dequantize() if workaround else weight)
try:
    pickle.loads(saved)
except TypeError as error:
    if "'shape'" not in str(error):
        raise
    print(f"expected the weight to load, got {error!r}")
    sys.exit("BUG")
print("expected the weight to load, and nothing raised")
