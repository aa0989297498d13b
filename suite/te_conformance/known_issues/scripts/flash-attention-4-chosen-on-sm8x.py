"""TE chooses FlashAttention 4 on GPUs of compute capability 8.x, which it does not support."""

import os
import sys

import torch
from transformer_engine.pytorch.attention.dot_product_attention import utils

workaround = "--workaround" in sys.argv
os.environ["NVTE_FLASH_ATTN"] = "0" if workaround else "1"
_, version, *_ = utils.get_attention_backend(utils.AttentionParams())
wrong = version is not None and version.major == 4 and torch.cuda.get_device_capability() < (9, 0)
print(f"expected no FlashAttention 4 below compute capability 9.0, got version {version}")
sys.exit("BUG" if wrong else 0)
