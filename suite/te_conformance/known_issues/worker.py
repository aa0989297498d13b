"""The process that `running.py` starts."""

import gc
import io
import os
import sys
import warnings
from contextlib import redirect_stdout, suppress
from dataclasses import replace
from importlib import import_module
from multiprocessing.connection import Connection
from pathlib import Path
from unittest import mock

import torch

from te_conformance import processes
from te_conformance.machine.capabilities import WHY_NOT, dotted
from te_conformance.machine.detection import detect
from te_conformance.targets import te
from te_conformance.targets.te import attention, uses

VERDICT = "BUG"
"""A script exits with this word while its bug is there. A traceback would also exit with 1."""


def run(script: str, device: str) -> tuple[str, str]:
    # Simulated TE runs on the CPU.
    source = Path(script).read_text().replace('"cuda"', f'"{device}"')
    printed, process = io.StringIO(), os.getpid()
    state, problem = "gone", ""
    try:
        with mock.patch.dict(os.environ), redirect_stdout(printed):
            warnings.simplefilter("ignore")
            sys.argv = [script]
            torch.manual_seed(0)
            exec(compile(source, script, "exec"), {"__name__": "__main__"})
    except SystemExit as end:
        if end.code == VERDICT:
            state = "shows"
        elif end.code:
            state, problem = "broke", f"it exited with {end.code!r}, and not with {VERDICT!r}"
    except Exception as error:
        state, problem = "broke", f"it raised {type(error).__name__}: {error}"
    if os.getpid() != process:  # A second rank.
        os._exit(0)
    return state, problem.partition("\n")[0] or printed.getvalue().strip().rpartition("\n")[2]


def cleaned_up(device: str) -> bool:
    """Whether the next script can start as in a new process."""
    if "transformer_engine.pytorch" not in sys.modules or uses.capture_was_cut_short():
        return False
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()
    te.TeTarget(torch.device(device)).reset()
    attention.choose_again()
    gc.collect()  # Freeing a graph during the next capture would end it.
    gc.freeze()
    return True


def installation() -> tuple[str, tuple[object, ...]] | str:
    """The device and the fields of a `Stack`, or why TE cannot run."""
    found = detect(cpu_only=False)
    machine = replace(found, te=te.probe(has_gpu=found.gpu is not None))
    if why_not := WHY_NOT["te"](machine):
        return ": ".join(filter(None, [why_not, machine.te.import_error]))
    capability = dotted(machine.te_capability or ())
    versions = machine.te.version, machine.torch, capability, machine.te.simulated
    return "cuda" if machine.gpu else "cpu", versions


def serve(connection: Connection) -> None:
    while question := connection.recv():
        state, said = run(*question)
        try:
            is_spoilt = not cleaned_up(question[1])
        except Exception:
            is_spoilt = True
        connection.send((state, said, is_spoilt))
    connection.send(installation())


if __name__ == "__main__":
    processes.die_with_parent()
    for _module in sys.argv[2:]:
        import_module(_module)
    with suppress(EOFError):
        serve(Connection(int(sys.argv[1])))
