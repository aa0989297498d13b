"""Small models to audit, and the targets to audit them on."""

import importlib.util
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from te_conformance.audit import Budget, Plan
from te_conformance.targets import te
from te_conformance.targets.registry import TARGETS
from te_conformance.workloads.language.gpt import Size

WIDTH = 64
TINY_GPT = Size("tiny", 64, heads=2, layers=1, length=16, batch=16, learning_rate=5e-3, steps=50)

needs_te = pytest.mark.skipif(
    not te.probe(has_gpu=False).simulated, reason="TE does not run here: use ci/te-on-cpu"
)
on_each_target = pytest.mark.parametrize("target", ["torch", pytest.param("te", marks=needs_te)])


def fresh(name):
    target = TARGETS[name](torch.device("cpu"))
    target.reset()
    return target


def module_of(target, described):
    torch.manual_seed(0)
    shapes = described.parameters().items()
    weights = {n: torch.randn(shape) * (0.1 if len(shape) == 2 else 1) for n, shape in shapes}
    return target.build(described, weights)


def example(name):
    path = Path(__file__).parents[2] / "examples" / f"{name}.py"
    spec = importlib.util.spec_from_file_location(name, path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def plan_of(precisions, **budget):
    layers = {name: {"precision": precision} for name, precision in precisions.items()}
    return Plan(version=1, budget=Budget(**budget), layers=layers)


def batches(count=4, rows=64, seed=1):
    return list(torch.randn(count, rows, WIDTH, generator=torch.Generator().manual_seed(seed)))


def loss(model, x):
    return F.mse_loss(model(x).float(), x.roll(1, -1).float())


def chain(depth=3):
    """Its layers are named 0, 2, 4 and so on."""
    torch.manual_seed(0)
    pairs = [(nn.Linear(WIDTH, WIDTH), nn.ReLU(inplace=True)) for _ in range(depth)]
    return nn.Sequential(*[module for pair in pairs for module in pair][:-1])


class Branches(nn.Module):
    """Residual layers. A planted fault changes what one layer sees, and nothing that others do."""

    def __init__(self, outliers=(), tiny=(), count=6, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.layers = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(count))
        self.gains = [1e-9 if index in tiny else 0.3 for index in range(count)]
        self.channels = torch.ones(count, WIDTH)
        for index in outliers:
            self.channels[index, 5] = 1e6
            self.layers[index].weight.data[:, 5] /= 1e6

    def forward(self, x):
        for layer, gain, channels in zip(self.layers, self.gains, self.channels, strict=True):
            x = x + gain * layer(x * channels)
        return x


def planted():
    return Branches(outliers=[1, 4], tiny=[2]), batches(), loss


def kinds(watch_layers):
    return {
        name: {(finding.kind, finding.operand) for finding in record.findings}
        for name, record in watch_layers.items()
        if record.findings
    }


def hooks_of(model):
    return [hook for m in model.modules() for hook in (*m._forward_hooks, *m._forward_pre_hooks)]
