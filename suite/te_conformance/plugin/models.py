"""`--model`: gives the checks of `test_model.py` their cases, and says what they covered."""

import os
from collections import Counter
from collections.abc import Iterator, Sequence

import pytest

from te_conformance.plugin.known_issues import ISSUES
from te_conformance.plugin.model_cases import Cases
from te_conformance.plugin.session import CONTEXT
from te_conformance.report import models
from te_conformance.store import configs
from te_conformance.store.files import BadFile
from te_conformance.store.models import Model
from te_conformance.store.results import Check, LayerSpeed

CASES = pytest.StashKey[Cases]()
ARGUMENTS = {"model_gemm", "model_layer", "model_row", "model_pass", "model_recording"}
LISTED_SWITCHES = 8


def pytest_configure(config: pytest.Config) -> None:
    if CONTEXT not in config.stash:
        return
    try:
        loaded = {path: configs.load(path) for path in config.option.model}
        for path in (path for path, model in loaded.items() if not model.layers):
            raise BadFile(path, "it has no layer to check")
    except BadFile as error:
        raise pytest.UsageError(f"unusable model {error}") from error
    names = Counter(model.name for model in loaded.values())
    named = [
        model.model_copy(update={"name": str(path)}) if names[model.name] > 1 else model
        for path, model in loaded.items()
    ]
    config.stash[CASES] = Cases(named, config.stash[CONTEXT].machine)


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    if metafunc.definition.get_closest_marker("model") and CASES in metafunc.config.stash:
        for argument in ARGUMENTS.intersection(metafunc.fixturenames):
            metafunc.parametrize(argument, metafunc.config.stash[CASES].of(argument))


class Coverage:
    """Of each model, on the target that matters most."""

    def __init__(self, config: pytest.Config, checks: Sequence[Check]) -> None:
        self.config, self.checks, self.cases = config, checks, config.stash[CASES]
        targets = config.stash[CONTEXT].targets
        self.target = "te" if "te" in targets else next(iter(targets), "")

    def problems(self) -> list[str]:
        """Other checks may have passed, but the model was asked for by name."""
        judged = [c for c in self.checks if c.outcome in ("passed", "failed")]
        return [
            f"--model: no layer of {model.name} was checked or timed on {self.target}"
            for model in self.cases.models
            if not self._of(model, [c for c in judged if c.target == self.target])
        ]

    def speeds(self) -> list[LayerSpeed]:
        return [layer for model in self.cases.models for layer in self._speeds(model)]

    def lines(self) -> Iterator[str]:
        for model in self.cases.models:
            share = models.checked(model, self.checks, self.target, self.cases.most_tokens)
            yield f"model {model.name}: {share}"
            if speeds := self._speeds(model):
                yield f"model {model.name}: {models.step(model, speeds, self.target)}"
            for line in (
                *self._known_issues(model),
                *self._switches(model),
                *models.caveats(model),
            ):
                yield f"model {model.name}, {line}"

    def _of(self, model: Model, checks: Sequence[Check]) -> list[Check]:
        own = Cases([model], self.cases.machine)
        ids = {str(case) for argument in ARGUMENTS for case in own.values(argument)}
        return [check for check in checks if check.parameters in ids]

    def _speeds(self, model: Model) -> list[LayerSpeed]:
        timings = [timing for check in self.checks for timing in check.evidence.timings]
        return models.speeds(model, timings, self.target, self.cases.most_tokens)

    def _known_issues(self, model: Model) -> Iterator[str]:
        if self.target != "te":
            return
        names = [check.key for check in self._of(model, self.checks)]
        found = models.touching(model, self.config.stash[ISSUES], names)
        yield from (f"known issue: {issue.heading}" for issue in found)
        if not found:
            yield "known issues: none is listed for its modules, recipes and options"

    def _switches(self, model: Model) -> Iterator[str]:
        """Many are read when TE is imported, so this run cannot set them."""
        other = [f"{k}={v}" for k, v in model.switches.items() if os.environ.get(k) != v]
        if other:
            shown = ", ".join(other[:LISTED_SWITCHES]) + ", ..." * (len(other) > LISTED_SWITCHES)
            yield f"notice: the job had {shown}, and this run does not"
