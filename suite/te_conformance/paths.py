"""Where the package keeps its files."""

from pathlib import Path

PACKAGE = Path(__file__).resolve().parent
CHECKS = PACKAGE / "checks"
RUN_INI = PACKAGE / "run.ini"

IN_CHECKOUT = not (PACKAGE / "baselines").is_dir()
SHIPPED_BASELINES = (PACKAGE.parents[1] if IN_CHECKOUT else PACKAGE) / "baselines"
