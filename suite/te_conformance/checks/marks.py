"""Markers that several files of checks share."""

import pytest

uses = pytest.mark.uses.with_args
"""The check exists only on targets that offer these kinds of spec, recipes and protocols."""
