"""A module on one GPU while another is current, as under `device_map` or in a pipeline."""

import torch
from torch import Tensor

from te_conformance.spec.grid import Row
from te_conformance.targets.base import Parts
from te_conformance.workloads.distributed.ranks import WORLD
from te_conformance.workloads.grid.blocks import WIDTH, Block, gaussian, tokens_of
from te_conformance.workloads.grid.model import fill, gradient_of


def passes(target: Parts, rank: int, row: Row, seed: int, elsewhere: bool) -> dict[str, Tensor]:
    """It runs in a rank's process, because a kernel on the wrong GPU ends its CUDA context."""
    device = torch.device("cuda", (rank + elsewhere) % WORLD)
    block = Block(target, row, device, row.precision.dtype)
    for name, values in block.draw(seed).items():
        fill(block.parts()[name], values)
    x = gaussian((*tokens_of(row, 2), WIDTH), seed).to(device, row.precision.dtype)
    with target.autocast(row.precision.recipe):
        y = block(x.requires_grad_())
    y.backward(x.detach())
    return {"output": y, "grad(input)": gradient_of(x, "the input")}
