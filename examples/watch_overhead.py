"""Measures what watching adds to a training step.

    python examples/watch_overhead.py

Rounds with and without a watch take turns on one model, so that a change of load hits both.
"""

import time
from contextlib import nullcontext
from statistics import median, quantiles

import torch
from torch import nn

from te_conformance.audit import Watch
from te_conformance.report.timings import aligned
from te_conformance.spec import DELAYED, FP32
from te_conformance.targets.scaled_mm import TorchTarget
from te_conformance.workloads.language.gpt import GPT, SMALL, STANDARD
from te_conformance.workloads.language.training import Trainer

ROUNDS, STEPS = 9, 10
GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda" if GPU else "cpu")


def now():
    """On a CPU, the process's own time, which other work on the machine does not add to."""
    if not GPU:
        return time.process_time()
    torch.cuda.synchronize()
    return time.perf_counter()


def gpt(precision):
    trainer = Trainer(GPT(TorchTarget(DEVICE), STANDARD if GPU else SMALL, precision, seed=0))
    return trainer.model, lambda: trainer.step(trainer.batch())


def mlp():
    blocks = (nn.Sequential(nn.Linear(256, 256), nn.GELU()) for _ in range(8))
    model, x = nn.Sequential(*blocks).to(DEVICE), torch.randn(512, 256, device=DEVICE)
    optimizer = torch.optim.AdamW(model.parameters())

    def step():
        (model(x) - x).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()

    return model, step


def seconds(model, step, every=None):
    with Watch(model, every=every) if every else nullcontext() as watch:
        start = now()
        for _ in range(STEPS):
            step()
            if watch:
                watch.step()
        return now() - start


def added(times, plain):
    ratios = [time / base - 1 for time, base in zip(times, plain, strict=True)]
    return "{1:+.1%} ({0:+.1%} to {2:+.1%})".format(*quantiles(ratios))


def main():
    rows = [["model", "ms a step", "every=10", "every=1"]]
    models = {"GPT, FP8": gpt(DELAYED), "GPT, FP32": gpt(FP32), "8 nn.Linear, FP32": mlp()}
    for name, (model, step) in models.items():
        seconds(model, step, every=STEPS)
        rounds = [[seconds(model, step, every) for every in (None, 10, 1)] for _ in range(ROUNDS)]
        plain, *watched = zip(*rounds, strict=True)
        rows.append(
            [name, f"{median(plain) / STEPS * 1e3:.1f}", *(added(t, plain) for t in watched)]
        )
    print(f"time added on {DEVICE}: the median of {ROUNDS} rounds, and its quartiles")
    print(*aligned(rows), sep="\n")


if __name__ == "__main__":
    main()
