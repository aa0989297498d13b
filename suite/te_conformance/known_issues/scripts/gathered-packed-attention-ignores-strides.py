"""With cp_comm_type='all_gather', packed attention reads its incoming gradient as if it were
contiguous.
"""

import os
import sys
import tempfile

import torch
import torch.distributed as dist

store = f"file://{tempfile.mkstemp()[1]}"
rank = int(os.fork() == 0)  # Two ranks share the GPU. Importing TE may start CUDA.
import transformer_engine.pytorch as te

dist.init_process_group("gloo", store, rank=rank, world_size=2)
workaround = "--workaround" in sys.argv
if not hasattr(
    te.attention.dot_product_attention.context_parallel, "thd_cp_rank_order_to_sequence_order"
):
    print("expected no such bug in a TE this old")
    sys.exit(0)
os.environ.update(NVTE_FLASH_ATTN="0", NVTE_UNFUSED_ATTN="0")
core = te.DotProductAttention(2, 64, qkv_format="thd", attn_mask_type="padding_causal")
stream = torch.get_device_module("cuda").Stream()
core.set_context_parallel_group(dist.group.WORLD, [0, 1], stream, "all_gather")
*qkv, dy = torch.randn(4, 32, 2, 64, device="cuda", dtype=torch.bfloat16)
bounds = torch.tensor([0, 64], device="cuda", dtype=torch.int32)
lengths = {f"cu_seqlens_{name}": bounds for name in ("q", "kv", "q_padded", "kv_padded")}
dense = dy.flatten(-2)
strided = dense if workaround else dense.transpose(0, 1).contiguous().transpose(0, 1)
query = qkv[0].requires_grad_()
wanted, got = (torch.autograd.grad(core(*qkv, **lengths), query, g)[0] for g in (dense, strided))
error = ((got - wanted).norm() / wanted.norm()).item()
print(f"expected the same gradient for any strides, got an error of {error:.2f}")
sys.exit("BUG" if error > 0.05 else 0)
