"""Writes the table in docs/known-issues.md from the shipped file."""

import re
from pathlib import Path

from te_conformance.report.known_issues import fixed_in, harm
from te_conformance.store.known_issues import SHIPPED, load

PAGE = Path(__file__).resolve().parents[1] / "docs" / "known-issues.md"
HEADINGS = ["id", "bug", "applies to", "fixed in", "affects", "workaround", "seen on a GPU"]


def cells(issue):
    return [
        f"[{issue.id}]({issue.link})" if issue.link else issue.id,
        *(
            re.sub(r"[|*<]|\b_|_\b", r"\\\g<0>", text)
            for text in (
                f"{issue.title} ({harm(issue)})" if harm(issue) else issue.title,
                ", ".join(issue.ranges),
                fixed_in(issue.te) if issue.te else "",
                issue.affects,
                issue.workaround,
            )
        ),
        "yes" if issue.seen_on_gpu else "no",
    ]


def updated_page():
    rows = [HEADINGS, ["---"] * len(HEADINGS), *map(cells, load(SHIPPED))]
    table = "".join(f"| {' | '.join(row)} |\n" for row in rows)
    page, found = re.subn(r"(?m)^\| id \| bug \|.*\n(\|.*\n)*", lambda _: table, PAGE.read_text())
    assert found == 1, f"{PAGE} should have one table that starts with `| id | bug |`"
    return page


if __name__ == "__main__":
    PAGE.write_text(updated_page())
