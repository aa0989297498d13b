"""Compares the audit's plans for the language model with the usual rules, on held-out text.

python examples/compare_plans.py audit/plan.json [more plans]
"""

import math
import sys

from language_model import smollm

from te_conformance.audit import Plan, uniform_plan, verify
from te_conformance.report.timings import aligned


def rules(model):
    bf16, fp8 = uniform_plan(model, "bf16"), uniform_plan(model, "fp8_current")
    first, *_, last = fp8.layers
    ends = ("model.layers.0.", f"model.layers.{len(model.model.layers) - 1}.")

    def fp8_but(*prefixes):
        spared = {name: c for name, c in bf16.layers.items() if name.startswith(prefixes)}
        return fp8.model_copy(update={"layers": fp8.layers | spared})

    return {
        "BF16": bf16,
        "all FP8": fp8,
        "all but the first and last linear layers": fp8_but(first, last),
        "all but the first and last blocks": fp8_but(*ends),
        "all but those and the head": fp8_but(*ends, "lm_head"),
    }


def main(paths):
    ours = {f"audit, budget {plan.budget.limit:.1%}": plan for plan in map(Plan.load, paths)}
    model, held_out, loss = smollm(count=8, skip=4)  # Text that the audit has not seen at all.
    rows = [["plan", "FP8 FLOPs", "perplexity", "loss error"]]
    for name, plan in (rules(model) | ours).items():
        print(f"measuring {name}", file=sys.stderr)
        got = verify(model, held_out, loss, plan)
        rows.append([name, f"{got.fp8_share:.1%}", f"{math.exp(got.loss):.2f}", f"{got.error:.2%}"])
    print(*aligned(rows), f"perplexity in FP32: {math.exp(got.reference_loss):.2f}", sep="\n")


if __name__ == "__main__":
    main(sys.argv[1:])
