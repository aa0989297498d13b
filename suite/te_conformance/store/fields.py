"""The kinds of value that model files and recordings hold, with their limits."""

import unicodedata
from typing import Annotated

from packaging.version import Version
from pydantic import AfterValidator, BeforeValidator, Field


def _no_truth_value(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("it should be a number")
    return value


def _printable(text: str) -> str:
    if any(unicodedata.category(character) == "Cc" for character in text):
        raise ValueError(f"{text!r} has a control character")
    return text


Count = Annotated[int, BeforeValidator(_no_truth_value), Field(gt=0)]
Text = Annotated[str, Field(min_length=1, max_length=1000), AfterValidator(_printable)]
# A local part may hold anything, as NGC's do.
Release = Annotated[Text, AfterValidator(lambda text: Version(text.partition("+")[0]).public)]
Options = Annotated[
    dict[Text, bool | int | float | Text],
    Field(max_length=200),
    AfterValidator(lambda options: dict(sorted(options.items()))),
]
