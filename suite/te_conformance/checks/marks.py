"""Markers that several files of checks share."""

import pytest

uses = pytest.mark.uses.with_args
"""Generates the check only for targets that support these spec types, recipes and protocols."""
