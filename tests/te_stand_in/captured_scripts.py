"""Runs each script in a process of its own, as a job under `capture`, with the stand-in preloaded.

It takes a list of [path, arguments, folder]. Each folder gets the capture's logs, and a file
`verdict` with how the script ended and its last line.
"""

import gc
import json
import os
import signal
import sys
import warnings
from contextlib import redirect_stdout
from importlib import import_module
from io import StringIO
from pathlib import Path

SECONDS = 120


def run(path, arguments, folder):
    signal.alarm(SECONDS)
    sys.meta_path[0].recorder.log.folder, sys.argv = folder, [path, *arguments]
    source, first_rank, printed = Path(path).read_text(), os.getpid(), StringIO()
    source = source if os.getenv("SIMULATED_CARD") else source.replace('"cuda"', '"cpu"')
    warnings.simplefilter("ignore")
    end = "0"
    with redirect_stdout(printed):
        try:
            exec(compile(source, path, "exec"), {"__name__": "__main__"})
        except SystemExit as exit:
            end = str(exit.code or 0)
        except Exception as error:
            end = "traceback"
            print(repr(error))
    if os.getpid() == first_rank:
        Path(folder, "verdict").write_text(f"{end} {printed.getvalue().strip().splitlines()[-1]}")


if __name__ == "__main__":
    if os.getenv("SIMULATED_CARD"):
        import_module("simulated_gpu.plugin")
    for name in ("te_stand_in.plugin", "transformer_engine.pytorch", "torch.distributed.fsdp"):
        import_module(name)
    gc.freeze()
    for job in json.loads(sys.argv[1]):
        if child := os.fork():
            os.waitpid(child, 0)
        else:
            try:
                run(*job)
            finally:
                os._exit(0)
    os._exit(0)  # Frozen objects would be reported as leaks.
