"""The pytest plugin. It has no entry point, so that it stays out of users' other pytest runs."""

pytest_plugins = [
    f"{__name__}.{part}"
    for part in (
        "options",
        "session",
        "selection",
        "known_issues",
        "fixtures",
        "baselines",
        "timed",
        "verdict",
    )
] + ["te_conformance.checks.fixtures"]
