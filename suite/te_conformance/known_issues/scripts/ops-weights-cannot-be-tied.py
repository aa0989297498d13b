"""Assigning a parameter to te.ops.Linear.weight raises."""

import sys

import transformer_engine.pytorch as te

workaround = "--workaround" in sys.argv
kind = te.ops.BasicLinear if workaround else te.ops.Linear
first, second = kind(32, 32), kind(32, 32)
try:
    second.weight = first.weight
except KeyError as error:
    if "already exists" not in str(error):
        raise
    print(f"expected a tied weight, got {error!r}")
    sys.exit("BUG")
print("expected a tied weight, and nothing raised")
