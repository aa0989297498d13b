"""TE's debug features that log statistics. They need the package nvdlfw-inspect."""

import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from unittest import mock

import yaml

from te_conformance.targets.base import Missing

_TENSORS = ["activation", "weight", "gradient"]


@contextmanager
def logging(statistics: Sequence[str]) -> Iterator[dict[str, float]]:
    features = Path(str(import_module("transformer_engine").__file__)).parent / "debug" / "features"
    if not features.is_dir():
        raise Missing("debug.features")
    api, logs = import_module("nvdlfw_inspect.api"), import_module("nvdlfw_inspect.logging")
    state = import_module("transformer_engine.debug.pytorch.debug_state").TEDebugState
    feature = {"enabled": True, "tensors": _TENSORS, "stats": list(statistics)}
    section = {
        "enabled": True,
        "layers": {"layer_name_regex_pattern": ".*"},
        "transformer_engine": {"LogTensorStats": feature},
    }
    logged: dict[str, float] = {}

    def record(name: str, value: float, *_: object) -> None:
        logged[name] = float(value)

    # TE decides once whether debugging is on, and refuses to change its mind.
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.object(state, "debug_enabled", None),
        mock.patch.object(logs.MetricLogger, "log_scalar", record),
    ):
        config = Path(folder, "features.yaml")
        config.write_text(yaml.safe_dump({"all": section}))
        api.initialize(str(config), [str(features)], log_dir=folder)
        try:
            yield logged
            api.step()
        finally:
            api.end_debug()
