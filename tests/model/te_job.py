"""A job for `capture`: six steps of a few TE modules, with ever more tokens."""

import os
import signal
import sys

import torch

if not torch.cuda.is_available():
    import simulated_gpu.plugin  # noqa: F401
    import te_stand_in.plugin  # noqa: F401

import transformer_engine.pytorch as te
from transformer_engine.common import recipe


class Projection(te.Linear):
    def forward(self, x):
        return super().forward(x, is_first_microbatch=True)


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.up = Projection(32, 64, bias=False)
        self.mlp = te.LayerNormMLP(64, 48, normalization="RMSNorm", activation="swiglu")
        self.experts = te.GroupedLinear(2, 64, 32)
        self.attention = te.DotProductAttention(2, 16, window_size=(3, 0))
        self.norm = te.LayerNorm(32)
        self.head = te.ops.Sequential(te.ops.Linear(32, 16))

    def forward(self, x):
        with te.fp8_autocast(fp8_recipe=recipe.DelayedScaling(margin=1, amax_history_len=4)):
            x = te.checkpoint(self.mlp, self.up(x), use_reentrant=False)
            x = self.experts(x, [len(x), 0]).view(-1, 1, 2, 16)
        return self.head(self.norm(self.attention(x, x, x)))


torch.manual_seed(0)
net = Net()
optimizer = torch.optim.SGD(net.parameters(), 0.1)
for step in range(1, 7):
    loss = net(torch.randn(16 * step, 32, device="cuda", requires_grad=True)).square().mean()
    loss.backward()
    optimizer.step()
    print("loss", loss.item().hex(), flush=True)
if "--die" in sys.argv:
    os.kill(os.getpid(), signal.SIGKILL)
