"""What to run, as plain data without torch. References and targets share nothing else."""

from te_conformance.spec.modules import *  # noqa: F403
from te_conformance.spec.recipes import *  # noqa: F403
