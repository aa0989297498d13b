"""Takes a recording's steps again, and judges them against the recorded ones.

Each step gets the recorded inputs, and its optimizer the recorded gradients. So a difference stays
where it arose, and Adam does not amplify it.
"""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Literal, NamedTuple

import torch

from te_conformance.judge.exactly import all_equal, equal
from te_conformance.judge.measure import Measure
from te_conformance.judge.replays import distance, judge_result, judge_scaling, judge_update
from te_conformance.spec.models import Sized
from te_conformance.store.results import Replay
from te_conformance.targets.base import Missing, Parts, Target
from te_conformance.workloads.modules.problems import Problem
from te_conformance.workloads.recording.job import Job, RecordedStep, Tensors, on_the_host
from te_conformance.workloads.recording.packing import sample
from te_conformance.workloads.recording.recorder import Recorded, recorded_batch

_WAYS_OUT = {
    "the model": "load only the parameters: leave out each `_extra_state` and pass strict=False, "
    "after which delayed scales start from 1",
    "the optimizer": "convert its state, or go on with a new optimizer",
}

_PARTS: tuple[Literal["results", "scaling", "updated"], ...] = ("results", "scaling", "updated")
_ABSENT = torch.empty(0, 0)


class Replayed(NamedTuple):
    summary: Replay
    measures: list[Measure]


class DoesNotLoad(Exception):
    pass


def replay(target: Target, layer: Sized, recorded: Recorded) -> Replayed:
    """Stops after the first step that differs beyond rounding."""
    shapes, dtype = layer.spec.parameters(), layer.precision.dtype
    job = Job(target, layer, {name: torch.ones(s, dtype=dtype) for name, s in shapes.items()})
    if isinstance(target, Parts) and (foreign := target.foreign_content(recorded["model"])):
        raise DoesNotLoad(
            f"its FP8 state holds what TE never stores there, so TE was not given it ({foreign}). "
            "Way out: record again, as this recording was altered"
        )
    with _loading("the model"):
        job.module.load_state_dict(recorded["model"])  # Not `restore`, which allows pickles.
    with _loading("the optimizer"):
        job.optimizer.load_state_dict(recorded["optimizer"])
    why = "a load restores what was saved"
    measures = _at("after loading", all_equal(job.state(), recorded["state"], why))
    moved: list[tuple[bool, float, str]] = []
    whole_results_agree = True
    for number, old in enumerate(recorded["steps"], 1):
        if not all(measure.passed for measure in measures):
            break
        problem = replace(
            recorded_batch(layer, recorded, number), weights=on_the_host(job.parameters)
        )
        with _loading("the model", "raises in the next step"):
            new = job.step(problem, recorded["seed"] + number, old["results"])
        measures += _at(f"step {number}", _judge_step(layer, problem, new, old, number))
        whole_results_agree &= new["digest"] == old["digest"]
        moved += [
            (
                part == "results",
                distance(new[part][name], old[part][name]),
                f"{name} of step {number}",
            )
            for part in _PARTS
            for name in _differing(new[part], old[part])
            if new[part][name].shape == old[part][name].shape
        ]
    if first := next((measure for measure in measures if not measure.passed), None):
        detail = f"first {first.subject}: {first.got:.5g}, allowed {first.allowed}"
        return Replayed(Replay(outcome="differs beyond rounding", detail=detail), measures)
    if moved:
        _, most, where = max(moved)
        detail = f"by {100 * most:.2g}% in {where}"
    elif whole_results_agree:
        return Replayed(Replay(outcome="identical"), measures)
    else:
        detail = "only outside the stored sample, where it is not judged"
    return Replayed(Replay(outcome="differs within rounding", detail=detail), measures)


def _judge_step(
    layer: Sized, problem: Problem, new: RecordedStep, old: RecordedStep, number: int
) -> list[Measure]:
    """In the order in which a step computes them."""
    measures = []
    for part in _PARTS:
        got, wanted = new[part], old[part]
        differing = _differing(got, wanted)
        for name in wanted | got:
            if name not in differing:  # Equal, or only one of the stacks has it.
                pair = got.get(name, _ABSENT), wanted.get(name, _ABSENT)
                measures.append(equal(name, *pair, "both stacks must have it"))
            elif part == "results":
                exact = sample(problem.exact[name])
                measures += judge_result(layer.spec, layer.precision, name, got, wanted, exact)
            elif part == "scaling":
                measures.append(judge_scaling(name, got[name], wanted[name]))
            else:
                measures.append(judge_update(name, got[name], wanted[name], number))
    return measures


@contextmanager
def _loading(what: str, how: str = "is refused") -> Iterator[None]:
    try:
        yield
    except (Missing, torch.OutOfMemoryError):
        raise
    except Exception as error:  # Unpickling an older release's classes can raise anything.
        reason = " ".join(f"{type(error).__name__}: {error}".split())
        switch = re.search(r"NVTE_\w+=\w+", reason)
        way_out = f"if you trust the checkpoint, set {switch[0]}" if switch else _WAYS_OUT[what]
        raise DoesNotLoad(f"{what} {how}: {reason[:600]} Way out: {way_out}") from error


def _differing(got: Tensors, wanted: Tensors) -> list[str]:
    return [name for name in wanted if name in got and not torch.equal(got[name], wanted[name])]


def _at(when: str, measures: list[Measure]) -> list[Measure]:
    return [replace(measure, subject=f"{when}, {measure.subject}") for measure in measures]
