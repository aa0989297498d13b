"""The pytest plugin. It has no entry point, so that it stays out of users' other pytest runs."""

pytest_plugins = [
    f"{__name__}.{part}"
    for part in (
        "startup",
        "options",
        "workers",
        "session",
        "selection",
        "known_issues",
        "unsupported",
        "models",
        "known_issue_verdict",
        "recordings",
        "fixtures",
        "baselines",
        "timed",
        "safety",
        "records",
        "verdict",
        "terminal",
        "reporting",
    )
] + ["te_conformance.checks.fixtures"]
