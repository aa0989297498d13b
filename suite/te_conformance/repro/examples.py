"""What `known-issues --repro` prints for a site's own entry, which has no script."""

import shlex
from contextlib import suppress

from te_conformance.repro import rows
from te_conformance.repro.script import NoScript
from te_conformance.spec.grid import Row
from te_conformance.store.known_issues import Issue


def reproducer(issue: Issue) -> str:
    """A script, or else the command that writes one on a machine where the example fails."""
    if not issue.example:
        raise NoScript("its entry gives no `example`")
    selection = ["-k", issue.example]
    if not issue.example.startswith("test_"):
        try:
            row = Row.parse(issue.example)
        except ValueError as error:
            raise NoScript(str(error)) from None
        with suppress(NoScript):
            if row.names != row.plain.names:
                return rows.script(row).with_comment([issue.summary, f"Row: {row}"])
        selection = ["-k", "test_grid[", f"--row={row}"]
    command = ["te-conformance", "run", "--target=te", "--level=full", *selection, "--report=bug"]
    comment = "# On a machine with this bug, this writes its script to bug/repro/:"
    return f"{comment}\n{shlex.join(command)}\n"
