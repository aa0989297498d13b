"""`--model`: gives the checks of `test_model.py` their cases, and says what they covered."""

import os
from collections import Counter
from collections.abc import Iterator, Sequence

import pytest

from te_conformance.machine.capabilities import skip_reason
from te_conformance.plugin.model_cases import ModelCases
from te_conformance.plugin.session import CONTEXT
from te_conformance.report import models
from te_conformance.spec.te_names import RECIPE_CLASSES
from te_conformance.store import configs
from te_conformance.store.files import BadFile
from te_conformance.store.layers import ModelLayer
from te_conformance.store.models import Model
from te_conformance.store.results import Check, LayerSpeed

CASES = pytest.StashKey[ModelCases]()
ARGUMENTS = {
    "model_gemm",
    "model_layer",
    "model_row",
    "model_memory",
    "model_pass",
    "model_recording",
}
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
    config.stash[CASES] = ModelCases(named, config.stash[CONTEXT].machine)


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    if metafunc.definition.get_closest_marker("model") and CASES in metafunc.config.stash:
        for argument in ARGUMENTS.intersection(metafunc.fixturenames):
            metafunc.parametrize(argument, metafunc.config.stash[CASES].of(argument))


class Coverage:
    """How much of each model was checked, on the target that matters most."""

    def __init__(self, config: pytest.Config, checks: Sequence[Check]) -> None:
        self.config, self.checks, self.cases = config, checks, config.stash[CASES]
        targets = config.stash[CONTEXT].targets
        self.target = "te" if "te" in targets else next(iter(targets), "")

    def obstacles(self) -> list[str]:
        """Why a job cannot start on this machine."""
        found = (
            f"--model: {model.name} cannot run: {layer.name}: {why}"
            for model in self.cases.models
            for layer in model.layers
            if (why := layer.refusal if layer.stops_the_job else self._without_its_recipe(layer))
        )
        return list(dict.fromkeys(found))

    def problems(self) -> list[str]:
        """Other checks may have passed, but the model was asked for by name."""
        found = []
        for model in self.cases.models:
            in_fp8 = [layer for layer in model.layers if layer.precision.recipe]
            counted = model.model_copy(update={"layers": in_fp8 or model.layers})
            checks = [c for c in self._of(counted, self.checks) if c.target == self.target]
            checks = [check for check in checks if check.quantized or not in_fp8]
            # A row at the grid's own size does not stand in for a layer that was skipped.
            checks = [c for c in checks if c.kind != "grid" or "/" in c.parameters] or checks
            if not any(check.outcome in ("passed", "failed") for check in checks):
                what = f"no {'FP8 ' * bool(in_fp8)}layer of {model.name}"
                found.append(f"--model: {what} was checked or timed on {self.target}")
        return found

    def speeds(self) -> list[LayerSpeed]:
        return [layer for model in self.cases.models for layer in self._speeds(model)]

    def lines(self) -> Iterator[str]:
        for model in self.cases.models:
            share = models.checked(model, self.checks, self.target, self.cases.most_tokens)
            yield f"model {model.name}: {share}"
            if speeds := self._speeds(model):
                yield f"model {model.name}: {models.step(model, speeds, self.target)}"
            for line in (*self._switches(model), *models.caveats(model)):
                yield f"model {model.name}, {line}"

    def _without_its_recipe(self, layer: ModelLayer) -> str | None:
        context, recipe = self.config.stash[CONTEXT], layer.precision.recipe
        if not recipe or self.target != "te":
            return None
        if recipe.scaling not in context.targets["te"].recipes:
            return f"this TE lacks {RECIPE_CLASSES[recipe.scaling]}"
        return skip_reason(context.machine, {"te", "quantized", recipe.scaling})

    def _of(self, model: Model, checks: Sequence[Check]) -> list[Check]:
        own = ModelCases([model], self.cases.machine)
        judging = ARGUMENTS - {"model_memory"}  # Counting bytes says nothing of the results.
        ids = {str(case) for argument in judging for case in own.values(argument)}
        return [check for check in checks if check.parameters in ids]

    def _speeds(self, model: Model) -> list[LayerSpeed]:
        timings = [timing for check in self.checks for timing in check.evidence.timings]
        return models.speeds(model, timings, self.target, self.cases.most_tokens)

    def _switches(self, model: Model) -> Iterator[str]:
        """Many are read when TE is imported, so this run cannot set them."""
        other = [f"{k}={v}" for k, v in model.switches.items() if os.environ.get(k) != v]
        if other:
            shown = ", ".join(other[:LISTED_SWITCHES]) + ", ..." * (len(other) > LISTED_SWITCHES)
            yield f"notice: the job had {shown}, and this run does not"
