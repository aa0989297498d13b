"""Command-line options and markers."""

import argparse
from pathlib import Path

import pytest

from te_conformance.machine.capabilities import WHY_NOT, dotted
from te_conformance.option_values import duration, gpu_count
from te_conformance.spec import BLOCK_RECIPES
from te_conformance.spec.grid import Row
from te_conformance.spec.models import SizedRow
from te_conformance.targets.registry import TARGETS

REQUIREMENTS = [*WHY_NOT, "baseline"]

SUBJECTS = {
    "numerics": "modules against float64 references",
    "scaling": "casts, scales and amax history",
    "training": "a GPT trained to a loss threshold",
    "state": "multi-step behaviour: resume, recompute, caches, graphs",
    "grid": "TE's options and ways of calling, in generated combinations",
    "distributed": "several ranks; on GPUs it needs two",
    "hardware": "the tensor cores' accumulator, and a soak test",
    "upgrade": "records or replays; exists only with --record or --replay",
}
MARKERS = SUBJECTS | {
    "fp8": "a check of a quantized recipe, or its BF16 control",
    "gpu": "needs a GPU",
    "te": "runs on Transformer Engine",
    "bf16": "needs BF16",
    "quantized": "needs FP8 GEMMs: tensor cores on a GPU, emulation on a CPU",
    **{
        name: f"a block recipe; TE needs compute capability {dotted(blocks.capability)}"
        for name, blocks in BLOCK_RECIPES.items()
    },
    "model": "a layer of the model that --model names",
    "full": "exists only at --level full",
    "native": "exists only where its recipe is not emulated",
    "only_on(device, gib=(low, high))": "exists only on 'cuda' or 'cpu', with this much memory",
    "only_for(*targets)": "exists only for these targets",
    "uses": "exists only for targets that offer its modules, recipes and protocols",
}


def pytest_addoption(parser: pytest.Parser) -> None:
    add = parser.getgroup("te-conformance").addoption
    add(
        "--level",
        choices=["quick", "full"],
        default="quick",
        help="quick (default) is for every CI run; full adds shapes, examples and larger models",
    )
    add(
        "--target",
        choices=list(TARGETS),
        action="append",
        default=[],
        help="what to test; repeatable, and required once named (default: all that can run)",
    )
    add(
        "--require",
        type=requirement,
        metavar="NAME",
        action="append",
        default=[],
        help=f"fail unless such a check passes; repeatable: {', '.join(REQUIREMENTS)}, gpus=N",
    )
    add(
        "--checks",
        metavar="PATH",
        type=Path,
        action="append",
        default=[],
        help="a file or folder of your own checks, to run beside ours; write it as --checks=PATH",
    )
    add(
        "--model",
        metavar="FILE",
        type=Path,
        action="append",
        default=[],
        help="a Hugging Face config or a model file, whose layers take the place of the stock "
        "modules, grid and benchmarks; repeatable; write it as --model=FILE",
    )
    add(
        "--record",
        metavar="DIR",
        type=Path,
        help="store checkpoints and what the next steps computed; write it as --record=DIR",
    )
    add(
        "--replay",
        metavar="DIR",
        type=Path,
        help="resume a recording that you trust, and compare its steps; write it as --replay=DIR",
    )
    add(
        "--row",
        type=row,
        metavar="ID",
        action="append",
        default=[],
        help="a row to run in place of the grid's own, such as Linear-delayed-no_grad; repeatable",
    )
    add("--seed", type=seed, default=1234, help="seeds tensors and Hypothesis (default: 1234)")
    add("--cpu", action="store_true", help="test the CPU even where there is a GPU")
    add("--soak", type=duration, default=4.0, help="such as 90s, 10m or 2h; targets share it")
    add("--deadline", type=duration, default=600.0, help="for each check (default: 10m)")
    add("--report", metavar="DIR", type=Path, help="write results there; write it as --report=DIR")
    add("--node-name", help="this machine's name in the report (default: its host name)")
    add("--save-baseline", action="store_true", help="store this run's timings as the baseline")
    add("--extend-baseline", action="store_true", help="add this run's timings to the baseline")
    add("--baseline-note", metavar="TEXT", help="stored with the timings, e.g. how TE was built")
    add(
        "--baselines",
        metavar="DIR",
        type=Path,
        help="the site's baselines (default: ./baselines); write it as --baselines=DIR",
    )
    add(
        "--known-issues",
        metavar="FILE",
        type=Path,
        action="append",
        default=[],
        help="a site's own known issues, beside those shipped; write it as --known-issues=FILE",
    )
    add(
        "--accept-issue",
        metavar="ID",
        action="append",
        default=[],
        help="a known issue that hits the job of --model, and is not to fail the run; repeatable",
    )
    add(
        "--unsupported",
        metavar="FILE",
        type=Path,
        action="append",
        default=[],
        help="what a site's own build of TE lacks or refuses; write it as --unsupported=FILE",
    )
    add("--remeasure-into", type=Path, help=argparse.SUPPRESS)


def seed(text: str) -> int:
    if not 0 <= int(text) < 2**32:
        raise ValueError(text)
    return int(text)


def row(text: str) -> Row:
    try:
        return SizedRow.parse(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from error


def requirement(text: str) -> str:
    if text.startswith("gpus="):
        gpu_count(text)
    elif text not in REQUIREMENTS:
        known = ", ".join([*REQUIREMENTS, "gpus=N"])
        raise argparse.ArgumentTypeError(f"invalid choice: {text!r} (choose from {known})")
    return text


def pytest_configure(config: pytest.Config) -> None:
    for name, meaning in MARKERS.items():
        config.addinivalue_line("markers", f"{name}: {meaning}")
