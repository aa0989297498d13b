"""`pytest -p faults.plugin` plants the fault that the variable FAULT names.

It does so on import, so that ranks and other child processes have the fault too.
"""

import os

from faults import gains
from faults.catalogue import CATALOGUE

if os.environ["FAULT"] == "gain":
    gains.plant()
else:
    CATALOGUE[os.environ["FAULT"]].plant()


def pytest_collection_modifyitems(items):
    """The grid catches most faults, and would hide which other checks do."""
    items.sort(
        key=lambda item: (item.path.name == "test_grid.py") + item.name.startswith("test_grid")
    )


def pytest_runtest_teardown(item, nextitem):
    """One file's verdict is enough, unless every catching check is wanted."""
    last_of_its_file = nextitem is not None and nextitem.path != item.path
    if item.session.testsfailed and last_of_its_file and not os.environ.get("FAULT_THOROUGH"):
        item.session.shouldfail = "the fault is caught"
