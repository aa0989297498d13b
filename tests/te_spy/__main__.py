"""The `te-conformance` command, with TE over its stand-in."""

import sys

import te_stand_in.plugin  # noqa: F401
from te_conformance.cli import main

sys.exit(main())
