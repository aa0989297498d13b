"""A tensor-parallel GroupedLinear does not mark its weights as split."""

import sys

import transformer_engine.pytorch as te

workaround = "--workaround" in sys.argv
layer = te.GroupedLinear(2, 32, 32, bias=False, parallel_mode="column", tp_size=2)
if workaround:
    layer.set_tensor_parallel_attributes()
got = getattr(layer.weight0, "tensor_model_parallel", None)
print(f"expected tensor_model_parallel to be True, got {got}")
sys.exit(0 if got else "BUG")
