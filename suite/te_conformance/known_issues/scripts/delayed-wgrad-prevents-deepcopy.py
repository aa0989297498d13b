"""A module with delay_wgrad_compute holds a lock, so deepcopy raises."""

import copy
import sys

import transformer_engine.pytorch as te

workaround = "--workaround" in sys.argv
if not hasattr(te.Linear, "backward_dw"):
    print("this release has no delayed weight gradients")
    sys.exit()
layer = te.Linear(32, 32, delay_wgrad_compute=True)
try:
    second = te.Linear(32, 32, delay_wgrad_compute=True) if workaround else copy.deepcopy(layer)
    second.load_state_dict(dict(layer.named_parameters()), strict=False)
except TypeError as error:
    if "cannot pickle" not in str(error):
        raise
    print(f"expected a copy, got {error!r}")
    sys.exit("BUG")
print("expected a copy, and nothing raised")
