"""With a split vocabulary, the smoothed loss leaves out the other ranks' logits; its gradient is
right.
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
world, workaround = dist.group.WORLD, "--workaround" in sys.argv
if not hasattr(te, "parallel_cross_entropy"):
    print("this release has no parallel_cross_entropy")
    sys.exit()
logits, labels = torch.arange(8.0, device="cuda").view(1, 1, 8), torch.tensor([[1]], device="cuda")
wanted = torch.nn.functional.cross_entropy(logits.mT, labels, label_smoothing=0.5).item()
if workaround:
    parts = [torch.empty(1, 1, 4, device="cuda") for _ in range(2)]
    dist.all_gather(parts, logits.chunk(2, -1)[rank].clone())
    got = torch.nn.functional.cross_entropy(torch.cat(parts, -1).mT, labels, label_smoothing=0.5)
else:
    got = te.parallel_cross_entropy(logits.chunk(2, -1)[rank].clone(), labels, 0.5, True, world)
print(f"expected a loss of {wanted:.3f} on rank {rank}, got {got.item():.3f}")
sys.exit("BUG" if abs(got - wanted) > 0.01 else 0)
