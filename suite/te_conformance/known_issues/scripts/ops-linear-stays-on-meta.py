"""After reset_parameters(), te.ops.Linear still lists its meta parameters, not the real ones."""

import sys

import transformer_engine.pytorch as te

workaround = "--workaround" in sys.argv
layer = (te.ops.BasicLinear if workaround else te.ops.Linear)(32, 32, device="meta")
for part in layer.modules():
    if hasattr(part, "reset_parameters"):
        part.reset_parameters()
left = [name for name, parameter in layer.named_parameters() if parameter.is_meta]
print(f"expected no parameter on the meta device after reset_parameters(), got {left}")
sys.exit("BUG" if left else 0)
