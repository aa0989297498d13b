"""`--record` and `--replay`: the cases of `test_upgrade.py`, their files, and what they showed."""

import tempfile
from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import pytest

from te_conformance.plugin.model_cases import ModelCase, ModelCases
from te_conformance.plugin.models import CASES
from te_conformance.plugin.session import CONTEXT, runs_nothing, setting_of
from te_conformance.report import replays
from te_conformance.spec.models import Sized
from te_conformance.store import recordings
from te_conformance.store.files import BadFile
from te_conformance.store.results import Check
from te_conformance.targets.base import Target
from te_conformance.workloads.recording import packing, recorder
from te_conformance.workloads.recording.recorder import Recorded

STAGED = pytest.StashKey[Path]()
"""Where each case waits for the end of the run. xdist's workers share it."""
INDEX = pytest.StashKey[recordings.Index]()
RECORDS = "test_a_checkpoint_and_its_next_steps_are_recorded"


class Conclusion(NamedTuple):
    lines: list[str]
    problems: list[str]


def pytest_configure(config: pytest.Config) -> None:
    if CONTEXT not in config.stash:
        return
    if config.option.replay:
        config.stash[INDEX] = _replayable(config)
    if hasattr(config, "workerinput"):
        config.stash[STAGED] = Path(config.workerinput.get("staged", ""))
    elif config.option.record and not runs_nothing(config):
        try:
            recordings.prepare(config.option.record)
        except BadFile as error:
            raise pytest.UsageError(f"cannot record to {error}") from error
        staged = tempfile.TemporaryDirectory(prefix="te-conformance-")
        config.add_cleanup(staged.cleanup)
        config.stash[STAGED] = Path(staged.name)


@pytest.hookimpl(optionalhook=True)
def pytest_configure_node(node: Any) -> None:
    if STAGED in node.config.stash:
        node.workerinput["staged"] = str(node.config.stash[STAGED])


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    if metafunc.definition.get_closest_marker("upgrade") and CONTEXT in metafunc.config.stash:
        for argument, cases in (("recorded_layer", _to_record), ("replayed_layer", _to_replay)):
            if argument in metafunc.fixturenames:
                metafunc.parametrize(argument, list(cases(metafunc.config)))


@pytest.fixture
def keep(
    pytestconfig: pytest.Config, target: Target, recorded_layer: Sized
) -> Callable[[Recorded], None]:
    case = recordings.RecordedLayer.of(target.name, recorded_layer)
    return lambda tree: recordings.stage(pytestconfig.stash[STAGED], case, packing.pack(tree))


@pytest.fixture
def recorded(pytestconfig: pytest.Config, target: Target, replayed_layer: Sized) -> Recorded:
    folder, name = pytestconfig.option.replay, recordings.member(target.name, replayed_layer)
    content = recordings.read(folder, name)
    try:
        return recorder.unpacked(content, replayed_layer)
    except Exception as error:  # Foreign content can fail in any way.
        cause = f"{name} is not a recorded case: {type(error).__name__}: {error}"
        raise BadFile(folder / recordings.FILE, cause) from None


def conclude(config: pytest.Config, checks: Sequence[Check], finished: bool) -> Conclusion:
    """Also writes the recording, if all of it succeeded."""
    found = Conclusion([], [])
    own = [check for check in checks if check.kind == "upgrade"]
    if INDEX in config.stash:
        index, folder = config.stash[INDEX], config.option.replay
        done = [check for check in own if check.evidence.replays]
        found.lines.extend(replays.lines(folder, index, setting_of(config), done))
        found.problems.extend(_unmet(config, "replay", [check.parameters for check in done]))
    if STAGED in config.stash:
        folder, cases = config.option.record, recordings.staged(config.stash[STAGED])
        problems = list(_unmet(config, "record", [str(case.layer) for case in cases]))
        if not finished or any(c.name == RECORDS and c.outcome == "failed" for c in checks):
            why = "a case failed" if finished else "the run did not finish"
            problems = [f"--record: nothing was written, since {why}"]
        if not problems:
            try:
                size = recordings.write(folder, setting_of(config), config.stash[STAGED])
                found.lines.append(replays.written(folder, cases, size))
            except BadFile as error:
                problems.append(f"--record: cannot write {error}")
        found.problems.extend(problems)
    return found


def _replayable(config: pytest.Config) -> recordings.Index:
    try:
        index = recordings.load(config.option.replay)
    except BadFile as error:
        raise pytest.UsageError(f"unusable recording {error}") from error
    made_on, here = {case.target for case in index.cases}, config.stash[CONTEXT].targets
    absent = made_on - here.keys()
    if absent == made_on or (absent and not config.option.target):
        raise pytest.UsageError(
            f"--replay={config.option.replay} was recorded on the target "
            f"{' and '.join(sorted(absent))}, and this run has only {', '.join(here)}"
        )
    return index


def _to_record(config: pytest.Config) -> Iterator[object]:
    """On the targets that are named, or else on the one that matters most."""
    if not config.option.record:
        return
    targets = config.option.target or list(config.stash[CONTEXT].targets)[:1]
    of_models = config.stash[CASES].values("model_recording")
    for layer, skip, _ in (
        {layer: ModelCase(layer) for layer in recorder.STOCK} | of_models
    ).values():
        marks = [pytest.mark.only_for(*targets), pytest.mark.skipif(bool(skip), reason=skip or "")]
        yield pytest.param(layer, marks=marks + [pytest.mark.model] * (layer in of_models))


def _to_replay(config: pytest.Config) -> Iterator[object]:
    targets: dict[Sized, list[str]] = {}
    for case in config.stash[INDEX].cases if INDEX in config.stash else []:
        targets.setdefault(case.layer, []).append(case.target)
    for layer, names in targets.items():
        yield pytest.param(layer, marks=pytest.mark.only_for(*names))


def _unmet(config: pytest.Config, verb: str, done: Collection[str]) -> Iterator[str]:
    """Other checks may have passed, but these were asked for by name."""
    if not done:
        yield f"--{verb} is not met: no case was {verb}ed"
        return
    cases = config.stash[CASES]
    for model in cases.models:
        layers = ModelCases([model], cases.machine).values("model_recording")
        if not any(str(layer) in done for layer in layers):
            yield f"--{verb} is not met: no layer of {model.name} was {verb}ed"
