"""Faults to plant below the checks. `ci/faults` shows that each one turns the suite red."""
