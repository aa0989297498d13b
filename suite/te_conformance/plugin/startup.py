"""What must happen before pytest parses its options, and before torch is imported."""

import os
import shlex
import sys
from itertools import pairwise

import pytest

from te_conformance.store import report_folder

# The entry point and the module of each plugin that the checks need.
NEEDED = {"benchmark": "pytest_benchmark.plugin", "hypothesispytest": "_hypothesis_pytestplugin"}


def pytest_addoption(pluginmanager: pytest.PytestPluginManager) -> None:
    config = pluginmanager.get_plugin("pytestconfig")
    assert isinstance(config, pytest.Config)
    args = [
        *config.getini("addopts"),
        *shlex.split(os.getenv("PYTEST_ADDOPTS", "")),
        *map(str, config.invocation_params.args),
    ]
    report_folder.discard_named_in(args)

    # With PYTEST_DISABLE_PLUGIN_AUTOLOAD, pytest loads only the plugins that are named.
    named = {after for before, after in pairwise(args) if before == "-p"}
    named |= {arg.removeprefix("-p") for arg in args if arg.startswith("-p")}
    named |= set(os.getenv("PYTEST_PLUGINS", "").split(","))
    for name, module in NEEDED.items():
        if not named & {name, module, f"no:{name}"} and not _is_loaded(module, pluginmanager):
            pluginmanager.load_setuptools_entrypoints("pytest11", name)


def require_plugins(config: pytest.Config) -> None:
    for name, module in NEEDED.items():
        if not _is_loaded(module, config.pluginmanager):
            raise pytest.UsageError(f"the checks need the pytest plugin {name}, which is disabled")


def _is_loaded(module: str, pluginmanager: pytest.PytestPluginManager) -> bool:
    return module in sys.modules and pluginmanager.is_registered(sys.modules[module])
