"""A reproducer: a script that imports nothing of ours, and the tensors that it loads."""

import io
import os
import warnings
from collections.abc import Sequence
from contextlib import redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from unittest import mock

from te_conformance.spec import Recipe
from te_conformance.spec.te_names import recipe_call

DEVICE = 'device = "cuda" if torch.cuda.is_available() else "cpu"'
TE = "import transformer_engine.pytorch as te"
RECIPES = "from transformer_engine.common import recipe as recipes"
AUTOCAST = (
    'autocast = lambda r: te.autocast(bool(r), recipe=r) if hasattr(te, "autocast")'
    " else te.fp8_autocast(bool(r), fp8_recipe=r)"
)


class NoScript(Exception):
    """Says why a failure cannot be put into a script."""


@dataclass(frozen=True)
class Script:
    code: str
    data: bytes = b""
    """The content of the file beside it, which has its name and the suffix `.pt`."""

    def with_comment(self, about: Sequence[str]) -> str:
        lines = ["Exits 1 while this bug is there:", "", *"\n".join(about).splitlines()]
        # The first two lines are ours, because there Python obeys a comment that names an encoding.
        comment = (f"# {''.join(filter(str.isprintable, line))}".rstrip() for line in lines)
        return "\n".join([*comment, self.code.rstrip(), ""])

    def run(self) -> dict[str, Any]:
        """Runs it in this process, and returns its variables."""
        with (
            TemporaryDirectory() as folder,
            mock.patch.dict(os.environ),
            redirect_stdout(io.StringIO()),
            warnings.catch_warnings(),
        ):
            warnings.simplefilter("ignore")
            Path(folder, "script.pt").write_bytes(self.data)
            variables = {"__name__": "__main__", "__file__": f"{folder}/script.py"}
            exec(compile(self.code, "the reproducer", "exec"), variables)
        return variables

    def ending(self) -> BaseException | None:
        """Runs it, and returns what ended it, or None if it would exit with 0."""
        try:
            self.run()
        except SystemExit as end:
            return end if end.code else None
        except Exception as error:
            return error
        return None


def recipe_source(recipe: Recipe) -> str:
    name, options = recipe_call(recipe)
    given = "".join(f", {option}={value!r}" for option, value in options.items())
    return f"recipes.{name}(fp8_format=recipes.Format.{recipe.format}{given})"
