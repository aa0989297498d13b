"""The patterns by which options and checks are named."""

import re
from collections.abc import Iterable
from fnmatch import fnmatchcase


def matching(pattern: str, words: Iterable[str]) -> set[str]:
    """`pattern` is one or more globs, joined by `|`."""
    globs = pattern.split("|")
    return {word for word in words if any(fnmatchcase(word, glob) for glob in globs)}


def names(pattern: str, name: str) -> bool:
    """Only `*` is special, because the names of checks hold brackets."""
    return fnmatchcase(name, re.sub(r"[?[]", r"[\g<0>]", pattern))


def names_a_check(pattern: str, name: str) -> bool:
    """A pattern without brackets stands for all of a check's parameters."""
    return names(pattern, name) or names(pattern, name.partition("[")[0])
