"""All GEMMs of a process share one cuBLAS workspace, on the GPU that ran the first."""

import sys
from unittest import mock

import torch
import transformer_engine.pytorch as te
import transformer_engine_torch as tex

assert torch.cuda.device_count() > 1, "it needs two GPUs"
te.Linear(32, 32)(torch.ones(32, 32, device="cuda:0"))
there = "cuda:0" if "--workaround" in sys.argv else "cuda:1"
layer, x = te.Linear(32, 32, device=there), torch.ones(32, 32, device=there)
# The GEMM is not launched, as a workspace on another GPU could end the CUDA context.
not_launched = mock.patch.object(tex, "generic_gemm", return_value=[x, None, None, None])
with not_launched as gemm, torch.cuda.device(there):
    layer(x)
got = {str(t.device) for t in gemm.call_args.args if torch.is_tensor(t) and t.dtype == torch.uint8}
print(f"expected a workspace on {there}, got one on {', '.join(got)}")
sys.exit("BUG" if got != {there} else 0)
