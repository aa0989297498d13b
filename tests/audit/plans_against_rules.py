"""Plans a pretrained model at three budgets, and tests the plans and the rules on fresh text.

python tests/audit/plans_against_rules.py HuggingFaceTB/SmolLM2-135M-Instruct

It exits with 1 if a plan fails, or keeps less in FP8 than a rule that passes.
"""

import sys
from dataclasses import replace

from audited import example

from te_conformance.audit import Budget, table
from te_conformance.audit.planning import Planner
from te_conformance.audit.trials import Trials
from te_conformance.audit.verifying import verify_on
from te_conformance.report.timings import aligned

LIMITS = 0.02, 0.01, 0.005
PLANNING = 8


def progress(text):
    print(text, file=sys.stderr, flush=True)


def main(name):
    model, batches, loss = example("language_model").pretrained(name, count=2 * PLANNING)
    planner = Planner(
        Trials(model, batches[:PLANNING], loss, Budget()), None, "current", (), progress
    )
    fresh, verified, good = Trials(model, batches[PLANNING:], loss, Budget()), {}, True
    for limit in LIMITS:
        survey, judged = planner.survey(limit), {}
        for label, candidate in {"the plan": survey.chosen, **survey.rules}.items():
            if (key := str(candidate.plan.precisions)) not in verified:
                verified[key] = verify_on(fresh, candidate.plan, None)
            judged[label] = candidate, replace(verified[key], plan=candidate.plan)
        print(f"\nAt {limit:.1%}:", *aligned(table.candidates(judged)), sep="\n", flush=True)
        _, ours = judged["the plan"]
        rivals = [v.fp8_share for c, v in judged.values() if c.fits and v.passed]
        good &= ours.passed and ours.fp8_share >= max(rivals, default=0)
    return 0 if good else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]))
