"""`te-conformance model` and `capture`: the layers of a user's model, for `run --model`."""

import argparse
import sys
from contextlib import suppress
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

from te_conformance.capture import watching
from te_conformance.option_values import count
from te_conformance.report import models
from te_conformance.spec import RECIPES
from te_conformance.store import configs, files
from te_conformance.store.files import BadFile
from te_conformance.store.jobs import Job
from te_conformance.store.models import Model

PARALLEL_SIZES = (1, 2, 4, 8, 16)


def add_to(commands: Any) -> None:
    parser = commands.add_parser("model", help="list a model's layers, from its config")
    add = parser.add_argument
    add("path", type=Path, metavar="FILE", help="a Hugging Face config, or a model file")
    add("--tp", type=count, help=f"the tensor parallel size (default: {Job.tp})")
    add("--ep", type=count, help=f"the expert parallel size (default: {Job.ep})")
    add("--tokens", type=count, help=f"in one rank's microbatch (default: {Job.tokens})")
    add("--recipe", choices=[*RECIPES, "bf16"], help=f"default: {Job.recipe}")
    add("--out", type=Path, metavar="FILE", help="write a model file, for `run --model`")
    parser.set_defaults(command=_model)

    parser = commands.add_parser("capture", help="list the layers that a job really calls")
    add = parser.add_argument
    add("--out", type=Path, metavar="FILE", required=True, help="the model file to write")
    add("--steps", type=count, default=3, help="optimizer steps to watch (default: 3)")
    add("job", nargs="+", metavar="COMMAND", help="the job, after `--`")
    parser.set_defaults(command=_capture)


def _model(options: argparse.Namespace) -> int:
    given = {f.name: value for f in fields(Job) if (value := getattr(options, f.name))}
    job = replace(Job(**given), recipe=None) if options.recipe == "bf16" else Job(**given)
    model = configs.load(options.path, job if given else None)
    print(*models.described(model), sep="\n")
    refused = any(layer.refusal for layer in model.layers)
    if refused and (sizes := _fitting_parallel_sizes(options.path, job)):
        print(f"No shape is refused with --tp {' or '.join(sizes)}.")
    if options.out:
        _refuse_to_replace_another_file(options.out)
        files.write(options.out, model)
        print(f"Wrote {options.out}.")
    return 0


def _fitting_parallel_sizes(path: Path, job: Job) -> list[str]:
    sizes = []
    for tp in PARALLEL_SIZES:
        with suppress(BadFile):
            if not any(layer.refusal for layer in configs.load(path, replace(job, tp=tp)).layers):
                sizes.append(str(tp))
    return sizes


def _capture(options: argparse.Namespace) -> int:
    _refuse_to_replace_another_file(options.out)
    status, model, problem = watching.watch(options.job, options.out, options.steps)
    if problem or model is None:
        with suppress(OSError):  # The job's log may be on the disk that is full.
            print(f"te-conformance: {problem}", file=sys.stderr)
        return status or 2
    # The job's own output stays as it is.
    print(*models.described(model), f"Wrote {options.out}.", sep="\n", file=sys.stderr)
    return status


def _refuse_to_replace_another_file(out: Path) -> None:
    """Refuses an output path that holds another kind of file, such as the config."""
    if not out.parent.is_dir():
        raise BadFile(out, "its folder does not exist")
    if out.exists() and out.stat().st_size:
        try:
            files.read(out, Model)
        except BadFile as error:
            raise BadFile(
                out, "it exists and is not a model file, so it was not replaced"
            ) from error
