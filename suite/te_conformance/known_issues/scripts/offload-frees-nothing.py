"""CPU offload copies the activations to the host, and also keeps them on the GPU."""

import sys

import torch
import transformer_engine.pytorch as te

workaround = "--workaround" in sys.argv


def held(offload):
    layers = [te.LayerNormMLP(128, 512) for _ in range(3)]
    context, commit = te.get_cpu_offload_context(offload and not workaround, 2, 3, True, False)
    y = torch.randn(4096, 128, device="cuda", requires_grad=True)
    before = torch.cuda.memory_allocated()
    for layer in layers:
        with context:
            y = te.checkpoint(layer, y) if offload and workaround else layer(y)
        y = commit(y)
    torch.cuda.synchronize()
    torch.empty(1, device="cuda")
    return (torch.cuda.memory_allocated() - before) / 2**20


_, plain, got = map(held, (False, False, True))
print(f"expected about a third of {plain:.0f} MiB to stay on the GPU, got {got:.0f}")
sys.exit("BUG" if got > 0.8 * plain else 0)
