"""Every Python of a captured job runs this at its start. It may lack this package and its needs."""

import importlib.util
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

HERE = Path(__file__).parent
RECORDER = HERE.parents[1] / "targets" / "te" / "recorder.py"


class AfterTorch:
    """Starts the recorder once the job itself has imported torch."""

    searching = False

    def find_spec(self, name: str, path: object = None, target: object = None) -> Any:
        if name != "torch" or self.searching:
            return None
        self.searching = True
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self.searching = False
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_and_record(module: object) -> None:
                execute(module)
                record()

            spec.loader.exec_module = execute_and_record
        return spec


def record() -> None:
    spec: Any = importlib.util.spec_from_file_location("te_conformance_recorder", RECORDER)
    # Dynamo imports the module of each function that it traces.
    recorder = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(recorder)
    recorder.Recorder()


def run_the_hidden_one() -> None:
    """The job's environment may have a `sitecustomize` of its own."""
    sys.path[:] = [entry for entry in sys.path if Path(entry) != HERE]
    this = sys.modules.pop(__name__)
    try:
        with suppress(ModuleNotFoundError):
            importlib.import_module(__name__)
    finally:
        sys.modules.setdefault(__name__, this)


if __name__ == "sitecustomize":
    sys.meta_path.insert(0, AfterTorch())
    run_the_hidden_one()
