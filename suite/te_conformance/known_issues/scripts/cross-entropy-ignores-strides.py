"""The fused cross entropy takes the wrong rows of sliced logits or labels, and before 2.14 of
transposed logits.
"""

import sys

import torch
import transformer_engine.pytorch as te

workaround = "--workaround" in sys.argv
if not hasattr(te, "parallel_cross_entropy"):
    print("this release has no parallel_cross_entropy")
    sys.exit()
logits = torch.randn(2, 5, 16, device="cuda")[:, :-1]
labels = torch.randint(16, (2, 4), device="cuda")
wanted = torch.nn.functional.cross_entropy(logits.mT, labels, reduction="none")
got = te.parallel_cross_entropy(logits.contiguous() if workaround else logits, labels)
error = (got - wanted).abs().max().item()
print(f"expected torch's losses on logits[:, :-1], got some that are {error:.3f} off")
sys.exit("BUG" if error > 0.001 else 0)
