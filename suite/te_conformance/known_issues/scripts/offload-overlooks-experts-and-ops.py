"""CPU offload leaves the activations of GroupedLinear on the GPU, and up to 2.7 those of
te.ops.
"""

import sys

import torch
import transformer_engine.pytorch as te

workaround = "--workaround" in sys.argv


def held(offload):
    layers = [te.GroupedLinear(2, 128, 128) for _ in range(3)]
    context, commit = te.get_cpu_offload_context(offload and not workaround, 2, 3, True, False)
    y = torch.randn(8192, 128, device="cuda", requires_grad=True)
    before = torch.cuda.memory_allocated()

    def run(y):
        for layer in layers:
            with context:
                y = layer(y * 1, [4096, 4096])
            y = commit(y)
        return y

    y = te.checkpoint(run, y) if offload and workaround else run(y)
    torch.cuda.synchronize()
    torch.empty(1, device="cuda")
    return (torch.cuda.memory_allocated() - before) / 2**20


_, plain, got = map(held, (False, False, True))
print(f"expected about half of {plain:.0f} MiB to stay on the GPU, got {got:.0f}")
sys.exit("BUG" if got > 0.8 * plain else 0)
