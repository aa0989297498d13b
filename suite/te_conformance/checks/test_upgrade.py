"""Checkpoints of one stack, resumed on another. They exist only with `--record` or `--replay`."""

from collections.abc import Callable
from contextlib import nullcontext

import pytest

from te_conformance.checks.fitting import if_it_fits
from te_conformance.judge.measure import Expectations
from te_conformance.spec.models import Sized
from te_conformance.store.results import Evidence, Replay
from te_conformance.targets.base import Target
from te_conformance.workloads.recording.recorder import Recorded, judge_finite, record
from te_conformance.workloads.recording.replayer import DoesNotLoad, replay

pytestmark = [pytest.mark.upgrade, pytest.mark.fp8]


def test_a_checkpoint_and_its_next_steps_are_recorded(
    request: pytest.FixtureRequest,
    target: Target,
    recorded_layer: Sized,
    keep: Callable[[Recorded], None],
    seed: int,
    expect: Expectations,
) -> None:
    of_a_model = request.node.get_closest_marker("model")
    with if_it_fits(recorded_layer) if of_a_model else nullcontext():
        recorded = record(target, recorded_layer, seed)
    expect(judge_finite(recorded))
    keep(recorded)


def test_a_recorded_checkpoint_loads_and_goes_on_alike(
    target: Target,
    replayed_layer: Sized,
    recorded: Recorded,
    evidence: Evidence,
    expect: Expectations,
) -> None:
    try:
        with if_it_fits(replayed_layer):
            summary, measures = replay(target, replayed_layer, recorded)
    except DoesNotLoad as refusal:
        evidence.replays.append(Replay(outcome="does not load", detail=str(refusal)))
        raise AssertionError(f"does not load: {refusal}") from refusal
    evidence.replays.append(summary)
    expect(*measures)
