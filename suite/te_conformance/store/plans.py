"""A plan: the precision of each layer of a model, why, and the error that it may cause."""

from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, model_serializer

from te_conformance.spec import FP8_BY_RECIPE, PrecisionName
from te_conformance.store import files
from te_conformance.store.files import Strict

Quantity = Literal["loss", "output", "gradients"]
Kind = Literal["nn.Linear", "Conv1D", "experts", "router", "te", "te.ops"]


def _stored_name(precision: object) -> object:
    """A recipe's name stands for FP8 with that recipe."""
    return FP8_BY_RECIPE.get(precision, precision) if isinstance(precision, str) else precision


class Budget(Strict):
    """The allowed relative error of a quantity, against the model with FP32 layers."""

    on: Quantity = "loss"
    limit: Annotated[float, Field(gt=0, strict=True)] = 0.01


class Choice(Strict):
    precision: Annotated[PrecisionName, BeforeValidator(_stored_name)]
    reason: str = ""
    kind: Kind | None = None
    """What kind of module the layer is, for exports. Version 1 does not say."""

    @model_serializer(mode="wrap")
    def _without_unknowns(self, dump: Any) -> dict[str, object]:
        return {key: value for key, value in dump(self).items() if value is not None}


class Plan(Strict):
    version: Literal[1, 2]
    budget: Budget
    layers: Annotated[dict[str, Choice], Field(min_length=1)]
    """By the names of `named_modules`. A layer that is left out runs as it did."""

    @property
    def precisions(self) -> dict[str, PrecisionName]:
        return {name: choice.precision for name, choice in self.layers.items()}

    @staticmethod
    def load(path: str | Path) -> "Plan":
        return files.read(Path(path), Plan)

    def save(self, path: str | Path) -> None:
        files.write(Path(path), self)
