"""Writes the table of open issues in docs/known-issues.md from the shipped files."""

import re
from pathlib import Path

from te_conformance.known_issues.stacks import fixed_in
from te_conformance.report.known_issues import EFFECTS
from te_conformance.store.known_issues import shipped

PAGE = Path(__file__).resolve().parents[1] / "docs" / "known-issues.md"
HEADINGS = ["effect", "id", "bug"]


def cells(issue):
    name = f"[{issue.id}]({issue.link})" if issue.link else f"{issue.id} †"
    return [EFFECTS[issue.effect], name, re.sub(r"[|*<]|\b_|_\b", r"\\\g<0>", issue.title)]


def updated_page():
    still_open = sorted((i for i in shipped() if not fixed_in(i.te)), key=lambda i: i.rank)
    rows = [HEADINGS, ["---"] * len(HEADINGS), *map(cells, still_open)]
    table = "".join(f"| {' | '.join(row)} |\n" for row in rows)
    page, found = re.subn(
        r"(?m)^\| effect \| id \|.*\n(\|.*\n)*", lambda _: table, PAGE.read_text()
    )
    assert found == 1, f"{PAGE} should have one table that starts with `| effect | id |`"
    return page


if __name__ == "__main__":
    PAGE.write_text(updated_page())
