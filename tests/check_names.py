"""Prints the name of every case of every check on `te`, whatever this machine can run."""

import sys

import pytest

from te_conformance.paths import CHECKS, RUN_INI
from te_conformance.spec.ids import parameter_id


class Printer:
    def pytest_configure(self, config):
        config.option.row = []

    def pytest_make_parametrize_id(self, val):
        return parameter_id(val)

    def pytest_itemcollected(self, item):
        if not item.get_closest_marker("model"):  # Its cases come from a user's file.
            spec = getattr(item, "callspec", None)
            print(f"{item.originalname}[te{f'-{spec.id}' if spec else ''}]")


options = ["--collect-only", "--noconftest", "-pno:cacheprovider", "-pno:terminal", "-s"]
sys.exit(pytest.main([*options, "-Wignore", f"-c{RUN_INI}", str(CHECKS)], [Printer()]))
