"""Where the package keeps its files."""

from pathlib import Path

PACKAGE = Path(__file__).resolve().parent
CHECKS = PACKAGE / "checks"

IN_CHECKOUT = not (PACKAGE / "baselines").is_dir()
SHIPPED_BASELINES = (PACKAGE.parents[1] if IN_CHECKOUT else PACKAGE) / "baselines"
