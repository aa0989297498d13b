"""Every Python of a captured job runs this at its start. It may lack this package and its needs."""

import importlib.util
import json
import os
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

HERE = Path(__file__).parent
RECORDER = HERE.parents[1] / "targets" / "te" / "recorder" / "__init__.py"


class AfterImports:
    """Starts the recorder once the job has imported torch, and shows it each module it wants."""

    def __init__(self, setting: dict[str, Any]) -> None:
        self.setting = setting
        self.searching: set[str] = set()
        self.recorder: Any = None

    def find_spec(self, name: str, path: object = None, target: object = None) -> Any:
        if sys.meta_path[0] is not self:  # A finder in front would hide its modules.
            sys.meta_path.sort(key=lambda finder: finder is not self)
        wanted = name == "torch" or (self.recorder and self.recorder.wants(name))
        if not wanted or name in self.searching:
            return None
        self.searching.add(name)
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self.searching.remove(name)
        if spec and spec.loader and name not in sys.modules:
            execute = spec.loader.exec_module

            def execute_and_show(module: object) -> None:
                execute(module)
                self.start() if name == "torch" else self.recorder.on_import(module)

            spec.loader.exec_module = execute_and_show
        return spec

    def start(self) -> None:
        spec: Any = importlib.util.spec_from_file_location("te_conformance_recorder", RECORDER)
        # Dynamo imports the module of each function that it traces.
        package = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(package)
        self.recorder = package.Recorder(**self.setting)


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
    if _setting := os.environ.get("TE_CONFORMANCE_CAPTURE"):
        sys.meta_path.insert(0, AfterImports(json.loads(_setting)))
    run_the_hidden_one()
