"""load_state_dict refuses the delayed scales of every checkpoint, because they are stored as a
pickle.
"""

import os
import sys

import torch
import transformer_engine.pytorch as te
from transformer_engine.common import recipe

workaround = "--workaround" in sys.argv
os.environ["NVTE_ALLOW_UNSAFE_PICKLE_EXTRA_STATE"] = "1" if workaround else "0"
trained, resumed = te.Linear(32, 32), te.Linear(32, 32)
with te.fp8_autocast(fp8_recipe=recipe.DelayedScaling()):
    trained(torch.randn(32, 32, device="cuda", requires_grad=True))
try:
    resumed.load_state_dict(trained.state_dict())
except RuntimeError as error:
    if "Refusing to load" not in str(error):
        raise
    print(f"expected the checkpoint to load, got {error!r}")
    sys.exit("BUG")
print("expected the checkpoint to load, and nothing raised")
