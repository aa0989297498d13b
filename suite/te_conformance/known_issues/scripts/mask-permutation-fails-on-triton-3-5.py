"""The kernel that sorts a mask map does not compile with Triton 3.5 or newer, which torch 2.9
brings.
"""

import re
import sys

import torch
import transformer_engine.pytorch as te
from triton.compiler.errors import CompilationError

workaround = "--workaround" in sys.argv
tokens, routed = (
    torch.randn(8, 8, device="cuda", requires_grad=True),
    torch.eye(8, dtype=torch.bool, device="cuda"),
)
try:
    if workaround:
        te.moe_permute(tokens, routed.nonzero()[:, 1:].int(), 8, map_type="index")
    else:
        te.moe_permute(tokens, routed, 8)
except CompilationError as error:
    if not re.search("_argsort|get_int_dtype", str(error)):
        raise
    print(f"expected permuted tokens, got {error!r}")
    sys.exit("BUG")
print("expected permuted tokens, and nothing raised")
