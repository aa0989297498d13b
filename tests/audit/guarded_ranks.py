"""Work for `test_guard`, in a module that a rank can import."""

import torch
from audited import batches, chain, loss

from te_conformance.audit import Guard, uniform_plan


def shock_on_second_rank(target, rank, precision):
    model, raised = chain(2), []
    with Guard(model, uniform_plan(model, precision), target=target.name, patience=3) as guard:
        for step, x in enumerate(batches(9, seed=rank)):
            if (rank, step) == (1, 2):
                x[:, 0] *= 1e6
            (value := loss(model, x)).backward()
            guard.step(value)
            raised.append([now == "bf16" for now in guard.precisions.values()])
    return {"raised": torch.tensor(raised)}
