"""The shipped list is complete, and says nothing that cannot match. ci/known-issues runs it."""

import ast
import sys

import pytest

import known_issues_table
from support import python
from te_conformance.known_issues import words
from te_conformance.spec import RECIPES
from te_conformance.spec.grid import Row
from te_conformance.spec.options import MODULES, OPTIONS
from te_conformance.store.known_issues import SHIPPED, shipped

ISSUES = shipped()
MOST_LINES = 32
ARGUMENTS = {
    *("attention_mask", "cu_seqlens_q", "pad_between_seqs", "align_size:128", "topk:1"),
    *("score_function:sigmoid", "reduce_amax:False", "custom_amax_compute_algo"),
    *("attn_mask_type:causal", "attn_mask_type:padding*", "activation:*glu", "backward_override:*"),
    *("params_dtype:bfloat16", "NVTE_ALLOW_UNSAFE_PICKLE_EXTRA_STATE:1"),
    "NVTE_FP8_CURRENT_SCALING_POWER_2_SCALES:1",
}
"""Of TE, where the grid has no option of that name."""
MODULES_OUTSIDE_THE_GRID = {"DotProductAttention", "Fp8Padding", "ops.BasicLinear"}


def failing(holds):
    return [issue.id for issue in ISSUES if not holds(issue)]


@pytest.mark.parametrize("field", ["effect", "affects", "workaround", "source", "evidence", "job"])
def test_each_says_everything(field):
    assert failing(lambda issue: getattr(issue, field)) == []


def test_each_has_one_id_and_one_script():
    assert sorted(issue.script for issue in ISSUES) == sorted((SHIPPED / "scripts").glob("*.py"))


def test_each_script_is_short_and_stands_alone():
    def is_fit(issue):
        source = issue.script.read_text()
        imported = {
            name.partition(".")[0]
            for node in ast.walk(ast.parse(source))
            if isinstance(node, ast.Import | ast.ImportFrom)
            for name in [getattr(node, "module", None) or node.names[0].name]
        }
        foreign = {n for n in imported - sys.stdlib_module_names if "transformer_engine" not in n}
        length = sum(bool(line.strip()) for line in source.rpartition('"""')[2].splitlines())
        speaks = all(text in source for text in ('"--workaround"', '"BUG"', '"expected '))
        return foreign <= {"torch", "triton"} and speaks and length <= MOST_LINES

    assert failing(is_fit) == []


def test_no_match_excuses_every_failure():
    failures = ["RuntimeError: anything\n  in forward (linear.py:1)", "anything: got 1, allowed 0"]
    assert (
        failing(lambda i: i.fatal or not any(m.shows_in(f) for m in i.match for f in failures))
        == []
    )


def shows_in(match, example):
    if example.startswith("test_"):
        return match.covers(example)
    row = Row.parse(example)
    return match.culprits(row.module, row.recipe, row.names) is not None


def test_each_example_is_matched():
    assert failing(lambda i: not i.example or any(shows_in(m, i.example) for m in i.match)) == []


def test_each_pattern_names_a_check(tmp_path):
    names = python(tmp_path, "-m", "check_names").printed.splitlines()
    assert failing(lambda i: all(any(map(m.covers, names)) for m in i.match if m.check)) == []


def test_each_job_is_described_in_known_words():
    subjects = {*words.GROUPS, *words.FUNCTIONS, *MODULES, *MODULES_OUTSIDE_THE_GRID}
    known = {*words.LATER, *words.OF_THE_STEP, *OPTIONS, *RECIPES, "bf16", "fp8", *ARGUMENTS}
    uses = [[e.lstrip("!").split("|") for e in job.uses] for i in ISSUES for job in i.job]
    assert {name for first, *_ in uses for name in first} - subjects == set()
    assert {word for _, *rest in uses for entry in rest for word in entry} - known == set()


def test_the_manuals_table_is_up_to_date():
    page = known_issues_table.PAGE.read_text()
    assert page == known_issues_table.updated_page(), "run ci/known-issues-table"
