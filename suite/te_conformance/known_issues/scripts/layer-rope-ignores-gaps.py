"""A layer applies RoPE by cu_seqlens, not cu_seqlens_padded, so positions restart at the wrong
tokens.
"""

import inspect
import sys

import torch
import transformer_engine.pytorch as te

workaround = "--workaround" in sys.argv
if "cu_seqlens_q_padded" not in inspect.signature(te.MultiheadAttention.forward).parameters:
    print("this release has no gaps in layers")
    sys.exit()
layer = te.MultiheadAttention(
    128, 2, attention_dropout=0, qkv_format="thd", params_dtype=torch.bfloat16
)
ends = torch.tensor([0, 24, 48, 72], dtype=torch.int32, device="cuda")
size = 24 if workaround else 32
lengths = {"cu_seqlens_q": ends, "cu_seqlens_q_padded": ends // 24 * size, "max_seqlen_q": size}
lengths |= {name.replace("_q", "_kv"): value for name, value in lengths.items()}
x, angles = (
    4
    * torch.randn(size, 128, dtype=torch.bfloat16, device="cuda", requires_grad=True).repeat(3, 1),
    te.RotaryPositionEmbedding(64)(64),
)
y = layer(x, attn_mask_type="padding_causal", rotary_pos_emb=angles, **lengths)
apart = ((y[size : size + 24] - y[:24]).norm() / y[:24].norm()).item()
print(f"expected two equal sequences to get equal outputs, got {apart:.2f} apart")
sys.exit(0 if apart < 0.05 else "BUG")
