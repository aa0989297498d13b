"""Runs each script in a process of its own, with the stand-in preloaded and the suite out of reach.

A script's output goes to a .log beside it. The last line printed lists their exit statuses.
"""

import json
import multiprocessing
import os
import runpy
import sys
from importlib import import_module
from pathlib import Path

SECONDS = 300


def run(path):
    with path.with_suffix(".log").open("w") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    ours = ["te_conformance", *(name for name in sys.modules if name.startswith("te_conformance."))]
    sys.modules.update(dict.fromkeys(ours))
    runpy.run_path(path, run_name="__main__")


def status_of(path):
    child = multiprocessing.get_context("fork").Process(target=run, args=[path])
    child.start()
    child.join(SECONDS)
    child.kill()
    return child.exitcode


if __name__ == "__main__":
    if os.getenv("SIMULATED_CARD"):
        import_module("simulated_gpu.plugin")
    import_module("te_stand_in.plugin")
    if os.getenv("FAULT"):
        import_module("faults.plugin")
    import_module("transformer_engine.pytorch")
    print(json.dumps([status_of(Path(path)) for path in sys.argv[1:]]))
