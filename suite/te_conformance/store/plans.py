"""A plan: the precision of each layer of a model, why, and the error that it may cause."""

from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field

from te_conformance.store import files
from te_conformance.store.files import Strict

PrecisionName = Literal["fp8_current", "fp8_delayed", "bf16", "fp16", "fp32"]


class Budget(Strict):
    """The allowed relative error of the loss or output, against the model with FP32 layers."""

    on: Literal["loss", "output"] = "loss"
    limit: Annotated[float, Field(gt=0, strict=True)] = 0.01


class Choice(Strict):
    precision: PrecisionName
    reason: str = ""


class Plan(Strict):
    version: Literal[1]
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


def is_fp8(precision: PrecisionName) -> bool:
    return precision.startswith("fp8")
