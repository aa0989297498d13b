"""Runs reproducers on simulated TE 2.21.

The script for a planted fault must be short, and exit 1 with the fault and 0 without it. With
--rows, the scripts of the rows that passed in a report must exit 0.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from faults.running import TE_VERSION, run_checks
from releases import ROOT, folder_of
from te_conformance.repro import rows
from te_conformance.repro.script import NoScript
from te_conformance.spec.grid import Row
from te_conformance.store import results

# Each fault, and the check or the row that it fails.
PLANTED = {
    "ties_round_away": "test_every_code_and_tie_rounds_to_nearest_even[te-fp32-E4M3]",
    "weight_gradient_gain": "test_fp8_linear_multiplies and plain and delayed",
    "large_te_gemm_spoils_a_tile": "test_a_training_size_linear",
    "wrong_gelu_gradient": "test_fp8_module_errs and LayerNormMLP",
    "rope_backward_turns_forward": "test_rope_turns_each_pair",
    "expert_bias_reaches_the_weights": "test_the_router_chooses",
    "loss_mask_lost": "test_cross_entropy_is_exact",
    "epsilon_is_corrected_too": "test_an_optimizer_follows",
    "epsilon_ignored": "--row=LayerNormMLP-bf16-eps:0.25",
    "weight_cache_never_refreshed": "--row=Linear-current-is_first_microbatch",
    "scales_not_loaded": "--row=Linear-delayed-resume",
    "grouped_main_grad_overwritten": (
        "--row=GroupedLinear-bf16-microbatches+fuse_wgrad_accumulation"
    ),
    "recompute_draws_new_dropout": "--row=TransformerLayer-bf16-hidden_dropout:0.2+checkpoint",
}
MOST_LINES_OF_A_CALL, MOST_LINES_OF_A_ROW = 40, 100


def statuses(paths, release=TE_VERSION, **environment):
    """Each script's output stays beside it."""
    environment["PYTHONPATH"] = f"{folder_of(release)}:{ROOT}/tests:{ROOT}/suite"
    command = [sys.executable, "-Wignore", "-m", "te_stand_in.scripts", *paths]
    printed = subprocess.check_output(command, env=os.environ | environment)
    return json.loads(printed.splitlines()[-1])


def with_a_fault(fault, out):
    """Its script and that script's exit status, or why it has none."""
    chosen = PLANTED[fault]
    selection = ["-k", "test_grid[", chosen] if chosen.startswith("--row") else ["-k", chosen]
    run_checks("te", fault, *selection, "-x", f"--report={out / fault}")
    if not (scripts := sorted((out / fault).glob("repro/*.py"))):
        return None, [check.no_reproducer for check in results.load(out / fault).checks][-1:]
    return scripts[0], statuses(scripts[:1], FAULT=fault)[0]


def planted(faults, out):
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        found = dict(zip(faults, pool.map(with_a_fault, faults, [out] * len(faults)), strict=True))
    scripts = [script for script, _ in found.values() if script]
    healthy = dict(zip(scripts, statuses(scripts), strict=True))
    for fault, (script, status) in found.items():
        if script is None:
            yield False, f"{fault}: no script: {status}"
            continue
        lines, is_a_call = len(script.read_text().splitlines()), script.with_suffix(".pt").exists()
        most = MOST_LINES_OF_A_CALL if is_a_call else MOST_LINES_OF_A_ROW
        said = f"{fault}: {lines} lines, exits {status} with it and {healthy[script]} without"
        yield (status, healthy[script]) == (1, 0) and lines <= most, said


def of_passed_rows(folder, out):
    report, scripts = results.load(folder), {}
    for check in (c for c in report.checks if (c.name, c.outcome) == ("test_grid", "passed")):
        row = Row.parse(check.parameters)
        with suppress(NoScript):
            (path := out / f"row-{len(scripts)}.py").write_text(rows.script(row).code)
            scripts[path] = row
    card = {"SIMULATED_CARD": "h100"} if "simulated" in report.setting.device else {}
    found = statuses(scripts, report.setting.stack["TE"], **card)
    for (path, row), status in zip(scripts.items(), found, strict=True):
        yield status == 0, f"{row}: {path} exits {status}"


def main():
    parser = argparse.ArgumentParser(prog="ci/repros", description=__doc__)
    parser.add_argument("faults", nargs="*", metavar="FAULT", help="default: all that it knows")
    parser.add_argument("--rows", type=Path, metavar="REPORT", help="of ci/te-on-cpu -m grid")
    options = parser.parse_args()
    out = Path(tempfile.mkdtemp(prefix="repros-"))
    faults = options.faults or list(PLANTED)
    found = list(of_passed_rows(options.rows, out) if options.rows else planted(faults, out))
    for is_right, said in (pair for pair in found if not (options.rows and pair[0])):
        print(said if is_right else f"WRONG: {said}")
    right = sum(is_right for is_right, _ in found)
    print(f"{right} of {len(found)} scripts do as they should; see {out}")
    return not 0 < right == len(found)


if __name__ == "__main__":
    sys.exit(main())
