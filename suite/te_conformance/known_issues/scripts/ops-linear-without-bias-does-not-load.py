"""te.ops.Linear(bias=False) rejects its own state_dict."""

import sys

import transformer_engine.pytorch as te

workaround = "--workaround" in sys.argv
layer = te.ops.BasicLinear(32, 32) if workaround else te.ops.Linear(32, 32, bias=False)
try:
    layer.load_state_dict(layer.state_dict())
except RuntimeError as error:
    if "Unexpected key" not in str(error):
        raise
    print(f"expected its own state_dict to load, got {error!r}")
    sys.exit("BUG")
print("expected its own state_dict to load, and nothing raised")
