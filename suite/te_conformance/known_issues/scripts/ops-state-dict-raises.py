"""state_dict() of te.ops calls a method that no longer exists."""

import sys

import transformer_engine.pytorch as te

workaround = "--workaround" in sys.argv
layer = te.ops.Linear(32, 32)
try:
    state = dict(layer.named_parameters()) if workaround else layer.state_dict()
except AttributeError as error:
    if "get_fp8_meta" not in str(error):
        raise
    print(f"expected the layer's state, got {error!r}")
    sys.exit("BUG")
print("expected the layer's state, and nothing raised")
