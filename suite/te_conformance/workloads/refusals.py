"""Skips a check whose call this release of TE refuses in so many words."""

from collections.abc import Iterator
from contextlib import contextmanager

from te_conformance.targets.base import Configurable, Unavailable


@contextmanager
def if_supported(target: Configurable, what: str) -> Iterator[None]:
    try:
        yield
    except (ValueError, RuntimeError) as error:
        if target.is_refusal(error):
            raise Unavailable(what) from error
        raise
