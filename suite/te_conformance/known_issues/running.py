"""Runs known issues' scripts in another process, where they cannot disturb a check.

One process takes script after script, because starting TE costs far more than a script does. A
verdict that differs from the expected one is asked again of a new process.
"""

import sys
import tempfile
import time
from collections.abc import Sequence
from multiprocessing.connection import Pipe
from pathlib import Path
from typing import Any, Literal, NamedTuple

from te_conformance import processes
from te_conformance.known_issues.stacks import Stack

WORKER = "te_conformance.known_issues.worker"
# Importing TE from a cold file system and compiling a Triton kernel can take a minute.
TIMEOUT_SECONDS = 90
SECONDS_TO_END = 2


class Verdict(NamedTuple):
    state: Literal["shows", "gone", "broke"]
    said: str
    """The script's last line, or why it broke."""


class NoAnswer(Exception):
    pass


class Scripts:
    def __init__(self, device: str, imports: Sequence[str] = ()) -> None:
        """`imports` are modules that set up what is tested."""
        self.device, self.imports = device, imports
        self.child: processes.Child | None = None
        self.obstacle: str | None = None
        """Why no script can run here."""

    def stack(self) -> Stack:
        """The versions of the installed TE and torch. It also chooses the scripts' device."""
        try:
            answer = self._ask(None)
        finally:
            self.close()
        if isinstance(answer, str):
            raise NoAnswer(answer)
        self.device, versions = answer
        return Stack(*versions)

    def run(self, script: Path, expected_to_show: bool) -> Verdict:
        starts_ranks = "os.fork(" in script.read_text()  # CUDA does not survive a fork.
        if starts_ranks:
            self.close()
        is_new, verdict = self.child is None, self._attempt(script)
        if not is_new and (verdict.state == "shows") != expected_to_show:
            self.close()
            verdict = self._attempt(script)
        if starts_ranks:
            self.close()
        return verdict

    def close(self) -> None:
        if self.child:
            self.connection.close()  # An idle one then ends by itself.
            processes.wait([self.child], time.monotonic() + SECONDS_TO_END)
            processes.kill([self.child])
            self.output.close()
            self.folder.cleanup()
        self.child = None

    def _attempt(self, script: Path) -> Verdict:
        if self.obstacle:
            return Verdict("broke", self.obstacle)
        is_new = self.child is None
        try:
            state, said, is_spoilt = self._ask((str(script), self.device))
        except NoAnswer as why:
            self.close()
            if is_new and isinstance(why.__cause__, TimeoutError):  # Each would take as long.
                self.obstacle = f"an earlier script {why}"
            return Verdict("broke", f"it {why}")
        if is_spoilt:
            self.close()
        return Verdict(state, said)

    def _ask(self, question: object) -> Any:
        if self.child is None:
            self._start()
        try:
            self.connection.send(question)
            if not self.connection.poll(TIMEOUT_SECONDS):
                raise TimeoutError
            return self.connection.recv()
        except TimeoutError as error:
            raise NoAnswer(f"did not end in {TIMEOUT_SECONDS} s") from error
        except (EOFError, ConnectionError) as error:
            last = processes.written_to(self.output).strip().rpartition("\n")[2]
            raise NoAnswer(f"ended its process{f': {last}' * bool(last)}") from error

    def _start(self) -> None:
        self.connection, theirs = Pipe()
        self.folder = tempfile.TemporaryDirectory(prefix="te-conformance-scripts-")
        self.output = Path(self.folder.name, "output").open("w+b")  # noqa: SIM115
        environment = processes.same_imports() | processes.gloo_on_this_host()
        command = [sys.executable, "-m", WORKER, str(theirs.fileno()), *self.imports]
        with theirs:
            environment["TMPDIR"] = self.folder.name
            self.child = processes.start(command, self.output, environment, [theirs.fileno()])
