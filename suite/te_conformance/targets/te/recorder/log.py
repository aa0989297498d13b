"""The file in which one process of a captured job notes what it does."""

import functools
import json
import os
import sys
import uuid
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch

# A job without an optimizer has no steps.
MOST_CALLS = 200_000

After = Callable[[Any], None]
"""Takes what the watched call returned, or the exception that it raised."""


class Log:
    def __init__(self, folder: str) -> None:
        self.folder, self.calls_left = folder, MOST_CALLS
        self.files: dict[int, int] = {}

    def write(self, entry: dict[str, Any]) -> None:
        """One unbuffered line, so that a kill loses nothing."""
        if os.getpid() not in self.files:
            path = os.path.join(self.folder, f"{uuid.uuid4().hex}.log")
            self.files[os.getpid()] = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
        os.write(self.files[os.getpid()], f"{json.dumps(entry)}\n".encode())

    def guarded(self, action: Callable[..., Any], /, *args: object, **kwargs: object) -> Any:
        """Nothing that goes wrong here may reach the job."""
        try:
            return action(*args, **kwargs)
        except OSError as error:
            self.calls_left = 0
            with suppress(OSError):  # The job's log may be on the same disk.
                print(f"te-conformance: stopped capturing: {error}", file=sys.stderr)
        except Exception as error:
            self.guarded(self.write, {"missed": f"calls that could not be read: {error!r}"})

    def watch(
        self, owner: Any, name: str, before: Callable[..., After | None], label: str = ""
    ) -> None:
        """Shows `before` the arguments of each call. Given a `label`, it reports compiled calls."""
        function = getattr(owner, name)

        def traced() -> None:
            if label:
                self.guarded(self.write, {"missed": f"calls of {label} inside torch.compile"})

        if label:  # It then runs while tracing, and breaks no graph.
            torch.compiler.assume_constant_result(traced)

        @functools.wraps(function, updated=())
        def watching(*args: object, **kwargs: object) -> object:
            if torch.compiler.is_compiling():
                traced()
                return function(*args, **kwargs)
            after = self.guarded(before, *args, **kwargs) if self.calls_left > 0 else None
            if after is None:
                return function(*args, **kwargs)
            try:
                result = function(*args, **kwargs)
            except Exception as error:
                self.guarded(after, error)
                raise
            self.guarded(after, result)
            return result

        is_bound = isinstance(owner, type) and hasattr(function, "__self__")
        setattr(owner, name, staticmethod(watching) if is_bound else watching)
