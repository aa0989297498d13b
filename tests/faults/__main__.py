"""Plants each fault, one at a time, under an ordinary `pytest -m fp8`, and prints who caught it."""

import argparse
import os
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor

from faults import gains
from faults.catalogue import CATALOGUE
from faults.in_models import CONFIG_OF
from faults.in_upgrades import RECORDS, REPLAYS
from faults.running import run_checks
from te_conformance.paths import CHECKS

# One of each kind that the suite's own tests do not plant.
QUICK = ["ties_round_away", "history_loses_an_entry", "gradient_history_not_loaded", "ragged_edge"]
ONLY_AT_FULL = {
    "test_a_quantized_parameter_reads_as_its_values",
    "test_a_copy_of_a_quantized_parameter_outlasts_an_update",
    "test_a_huge_cast_reaches_its_last_element",
    "test_rope_reaches_the_end_of_a_long_context",
    "test_a_huge_parameter_is_clipped_and_updated_to_its_end",
    "test_a_huge_batch_of_tokens_keeps_its_last_rows",
    "test_cross_entropy_of_a_split_vocabulary_equals_the_whole",
    "test_megatron_blocks_in_fp8_track_bf16",
    "test_free_memory_holds_every_pattern",
    "test_training_steps_give_the_bits_that_other_cards_vote_on",
}


def main():
    parser = argparse.ArgumentParser(prog="ci/faults", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="FAULT", help="default: all")
    parser.add_argument("--quick", action="store_true", help="a few, for CI")
    parser.add_argument("--list", action="store_true", help="name the faults and run nothing")
    parser.add_argument("--thorough", action="store_true", help="go on after a file has failed")
    parser.add_argument("--gains", action="store_true", help="find the smallest gain errors caught")
    options = parser.parse_args()
    if unknown := [name for name in options.names if name not in CATALOGUE]:
        parser.error(f"no such fault: {', '.join(unknown)} (see --list)")
    faults = [CATALOGUE[name] for name in options.names or (QUICK if options.quick else CATALOGUE)]
    if options.list:
        print(*(f"{fault.name} ({fault.place}): {fault.description}" for fault in faults), sep="\n")
        return 0
    with ThreadPoolExecutor(min(os.cpu_count(), 8)) as pool:
        return smallest_gains(pool) if options.gains else catch(faults, pool, options.thorough)


def catch(faults, pool, thorough):
    def attempt(fault):
        if {RECORDS, REPLAYS} & set(fault.aimed_at):
            return in_an_upgrade(fault)
        if fault.aimed_at:
            level = "full" if set(fault.aimed_at) & ONLY_AT_FULL else "quick"
            names = " or ".join(f"{name}[" for name in fault.aimed_at)  # Not a file of that name.
            selection = ("-m", "fp8 or hardware", "-k", names, f"--level={level}")
            selection += (*files_of(fault.aimed_at), *fault.options)
            selection += ("--maxfail=1",) * (len(fault.aimed_at) == 1)
            selection += (f"--model={CONFIG_OF[fault.name]}",) if fault.name in CONFIG_OF else ()
            return run_checks(fault.target, fault.name, *selection, FAULT_THOROUGH="1")
        limit = [] if thorough else ["--maxfail=8"]
        flag = "1" * thorough
        return run_checks(fault.target, fault.name, "-m", "fp8", *limit, FAULT_THOROUGH=flag)

    print("| fault | planted in | what goes wrong | caught by |\n|---|---|---|---|", flush=True)
    missed = []
    for fault, outcome in zip(faults, pool.map(attempt, faults), strict=True):
        checks = dict.fromkeys(name.partition("[")[0] for name in outcome.missed_a_limit)
        caught = outcome.caught and checks.keys() >= set(fault.aimed_at)
        by = ", ".join(f"`{name}`" for name in checks) if caught else "**MISSED**"
        print(f"| `{fault.name}` | {fault.place} | {fault.description} | {by} |", flush=True)
        if not caught:
            missed.append(fault.name)
            print(outcome.output[-1500:], file=sys.stderr)
    print(f"\n{len(faults) - len(missed)} of {len(faults)} faults caught", *missed, sep="; missed ")
    return bool(missed)


def files_of(checks):
    """Collecting the others would take longer than most faults do."""
    files = sorted(CHECKS.glob("test_*.py"))
    return tuple(str(f) for f in files if any(f"def {name}(" in f.read_text() for name in checks))


def in_an_upgrade(fault):
    selection = ("-m", "upgrade", "-k", "Linear and delayed")
    with tempfile.TemporaryDirectory() as folder:
        if RECORDS in fault.aimed_at:
            return run_checks(fault.target, fault.name, *selection, f"--record={folder}")
        run_checks(fault.target, None, *selection, f"--record={folder}")
        trusted = {"NVTE_ALLOW_UNSAFE_PICKLE_EXTRA_STATE": "1"}
        return run_checks(fault.target, fault.name, *selection, f"--replay={folder}", **trusted)


def smallest_gains(pool):
    def climb(kernel, place):
        smallest, left = {}, gains.MODULES[kernel]
        for size in gains.SIZES:
            if left := [module for module in left if module not in smallest]:
                only = " or ".join(f"te-{module}-" for module in left)
                selection = ("-m", "fp8 and numerics and quantized", "-k", only)
                outcome = run_checks("te", "gain", *selection, GAIN=f"{kernel},{place},{size}")
                smallest |= {name.split("-")[1]: size for name in outcome.missed_a_limit}
        return smallest

    found = {
        (kernel, place): pool.submit(climb, kernel, place)
        for kernel in gains.MODULES
        for place in gains.PLACES
    }
    print("| module |", " | ".join(gains.PLACES), "|\n|---|---|---|")
    for kernel, modules in gains.MODULES.items():
        for module in modules:
            sizes = (found[kernel, place].result().get(module) for place in gains.PLACES)
            print(f"| {module} |", " | ".join(f"{s:.2%}" if s else "missed" for s in sizes), "|")
    return 0


sys.exit(main())
