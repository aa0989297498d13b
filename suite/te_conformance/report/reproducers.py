"""Puts the reproducers of a run's failures into its report folder."""

import base64
import re
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path

from te_conformance.store import files
from te_conformance.store.report_folder import REPRODUCERS
from te_conformance.store.results import Check

NAME_CHARACTERS = 120


def path_of(check: Check) -> str:
    """The path of a check's reproducer, relative to the report's folder."""
    words = re.sub(r"\W+", "_", check.key, flags=re.ASCII).strip("_")[:NAME_CHARACTERS]
    return f"{REPRODUCERS}/{words.removeprefix('test_')}_{zlib.crc32(check.key.encode()):08x}.py"


def write(scripts: Mapping[str, Sequence[str]], checks: Sequence[Check], folder: Path) -> None:
    """Each is the script's text, and the data that it loads in base64."""
    for check in (check for check in checks if check.key in scripts):
        (text, data), path = scripts[check.key], folder / path_of(check)
        path.parent.mkdir(exist_ok=True)
        if data:
            with files.replacing(path.with_suffix(".pt")) as file:
                file.write(base64.b64decode(data))
        files.write_text(path, text)


def written(checks: Sequence[Check], folder: Path) -> dict[str, str]:
    """The path of each failure's reproducer, if it has one of its own."""
    paths = {check.key: path_of(check) for check in checks if check.outcome == "failed"}
    return {key: path for key, path in paths.items() if (folder / path).is_file()}
