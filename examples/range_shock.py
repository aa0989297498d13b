"""Trains the small GPT through a range shock, with plain delayed scaling and with the guard.

    python examples/range_shock.py

The shock is one corrupt forward pass, whose update is thrown away as a careful trainer would.
It leaves nothing behind but a huge amax in the histories, which collapses the scales.
"""

from contextlib import nullcontext
from statistics import fmean

import torch

from te_conformance.audit import Guard, uniform_plan
from te_conformance.report.timings import aligned
from te_conformance.spec import DELAYED
from te_conformance.targets.scaled_mm import TorchTarget
from te_conformance.workloads.language.gpt import GPT, SMALL
from te_conformance.workloads.language.training import Trainer

SEEDS, SHOCK_STEP, SHOCK = range(5), 40, 2.0**20
AFTERWARDS = slice(SHOCK_STEP + 1, SHOCK_STEP + 41)


def corrupt_pass(model, batch):
    gains = [p for name, p in model.named_parameters() if name.endswith("mlp.layer_norm_weight")]
    for gain in gains:
        gain.data *= SHOCK
    loss = model.loss(batch)
    for gain in gains:
        gain.data /= SHOCK
    return loss.detach()


def train(target, size, seed, *, guarded, shock_step=None):
    """The loss of each step, and the guard if there is one."""
    target.reset()
    model = GPT(target, size, DELAYED, seed)
    trainer, losses = Trainer(model, seed), []
    with Guard(model, uniform_plan(model, "fp8_delayed")) if guarded else nullcontext() as guard:
        for step in range(size.steps):
            batch = trainer.batch()
            loss = corrupt_pass(model, batch) if step == shock_step else trainer.step(batch)
            losses.append(loss.item())
            if guard:
                guard.step(loss)
    return losses, guard


def main():
    target = TorchTarget(torch.device("cuda" if torch.cuda.is_available() else "cpu"))
    rows = [["seed", "no shock", "plain", "guarded", "switches", "without a shock", "top reach"]]
    for seed in SEEDS:
        calm, idle = train(target, SMALL, seed, guarded=True)
        plain, _ = train(target, SMALL, seed, guarded=False, shock_step=SHOCK_STEP)
        guarded, busy = train(target, SMALL, seed, guarded=True, shock_step=SHOCK_STEP)
        histories = [h for layer in idle.watch.layers.values() for h in layer.readings.values()]
        reach = max(reading.reach for history in histories for reading in history)
        means = [f"{fmean(losses[AFTERWARDS]):.3f}" for losses in (calm, plain, guarded)]
        counts = [str(len(guard.changes)) for guard in (busy, idle)]
        rows.append([str(seed), *means, *counts, f"{reach:.1f}"])
    print(f"mean loss over the 40 steps after the shock, torch target on {target.device}")
    print(*aligned(rows), sep="\n")


if __name__ == "__main__":
    main()
