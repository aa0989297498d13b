"""`te-conformance known-issues`."""

import pytest

from support import python
from te_conformance.cli import main
from te_conformance.report.known_issues import fixed_in

FIXED_IN_2_19 = "graphed-gradient-aliases-buffer"


def test_it_describes_the_installed_te_without_importing_it_or_torch(tmp_path):
    (tmp_path / "transformer_engine-2.12.0.dist-info").mkdir()
    (tmp_path / "transformer_engine-2.12.0.dist-info/METADATA").write_text("Version: 2.12.0+abc")
    code = "import sys; sys.modules['torch'] = sys.modules['transformer_engine'] = None; "
    done = python(
        tmp_path, "-c", code + "from te_conformance import cli; cli.main(['known-issues'])"
    )
    (issue,) = (text for text in done.printed.split("\n\n") if text.startswith(FIXED_IN_2_19))
    assert "fixed in: 2.19\n  evidence: not seen on real kernels" in issue
    assert done.printed.endswith("in TE 2.12.0 (installed).\n")
    assert max(map(len, done.printed.splitlines())) <= 100


@pytest.mark.parametrize(
    ("te", "listed", "notice"),
    [("all", True, False), ("2.19.0.dev0", False, False), ("3", False, True), ("1.13", True, True)],
)
def test_other_releases(capsys, te, listed, notice):
    assert main(["known-issues", "--te", te]) == 0
    output = capsys.readouterr().out
    assert (FIXED_IN_2_19 in output, "notice: " in output) == (listed, notice)


def test_a_sites_file(capsys, tmp_path):
    (tmp_path / "site.toml").write_text('version = 1\n[[issue]]\ncheck = "x"\nreason = "ours"')
    assert main(["known-issues", f"--known-issues={tmp_path}/site.toml"]) == 0
    assert capsys.readouterr().out.startswith("ours\n")


@pytest.mark.parametrize(
    ("option", "error"),
    [("--te=latest", "'latest' is not a version"), ("--known-issues=absent", "absent: No such")],
)
def test_bad_input(capsys, option, error):
    assert (main(["known-issues", option]), error in capsys.readouterr().err) == (2, True)


@pytest.mark.parametrize(
    ("affected", "te", "fix"),
    [
        (">=2.8,<2.10", None, "2.10"),
        ("<=2.14", None, "2.15"),
        ("<2.14.1", "2.14.0", "2.14.1"),
        ("==2.8.*", None, "2.9"),
        ("!=2.9.*", "2.8.0", "2.9"),
        ("!=2.9.*", None, "no release"),
        (">2.30", None, "no release"),
    ],
)
def test_the_release_that_fixes_it(affected, te, fix):
    assert fixed_in(affected, te).startswith(fix)
