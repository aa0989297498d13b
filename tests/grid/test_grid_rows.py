"""The committed rows cover what they claim to, and ids mean what they say."""

from itertools import combinations

import pytest

import grid_rows
from te_conformance.spec.grid import PRECISIONS, Row, committed
from te_conformance.spec.options import FACTORS, MODULES, OPTIONS
from te_conformance.store import known_issues

LEVELS = committed()
COVERING = [row for row in LEVELS if grid_rows.covers(row)]


def test_there_is_nothing_left_to_append():
    assert list(grid_rows.additions(LEVELS)) == []


def test_quick_has_every_pair_of_uses_on_any_gpu_with_fp8():
    rows = [r for r in COVERING if LEVELS[r] == "quick" and r.recipe in ("delayed", "current")]
    paired = {pair for row in rows for pair in combinations(row.options, 2)}
    names = [option.name for options in FACTORS.values() for option in options]
    possible = [
        pair
        for pair in combinations(names, 2)
        if any(grid_rows.covers(Row("Linear", recipe, pair)) for recipe in ("delayed", "current"))
    ]
    assert len(possible) > 1000
    assert set(possible) <= paired


def test_full_has_every_module_recipe_and_option_together():
    seen = {(row.module, row.recipe, name) for row in COVERING for name in row.options}
    names = [option.name for options in FACTORS.values() for option in options]
    triples = [(m, recipe, name) for m in MODULES for recipe in PRECISIONS for name in names]
    assert {t for t in triples if grid_rows.covers(Row(*t[:2], t[2:]))} <= seen


def test_an_id_gives_its_row_back():
    assert all(Row.parse(str(row)) == row for row in LEVELS)


def test_the_plain_run_keeps_only_what_changes_the_result():
    row = Row.parse("LayerNormMLP-bf16-bias:False+is_first_microbatch+use_reentrant:False")
    assert "checkpoint" in row.names
    assert row.plain.options == ("bias:False", "NVTE_BIAS_GELU_NVFUSION:0", "microbatches")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "module must be one of"),
        ("Linear-fp8", "recipe must be one of"),
        ("Linear-bf16-bais:False", "no option 'bais:False'"),
        ("Linear-bf16-quantized_model_init", "not for this module and recipe"),
        ("Linear-bf16-resume+deepcopy", "exclude each other"),
        ("Linear-bf16-checkpoint+input_without_grad", "needs an input with a gradient"),
    ],
)
def test_a_bad_id_names_its_cause(text, cause):
    with pytest.raises(ValueError, match=cause):
        Row.parse(text)


def test_shipped_issues_name_modules_and_options_that_exist():
    everything = Row("", "", tuple(OPTIONS))
    for issue in known_issues.shipped():
        for match in issue.match:
            globs = [glob for entry in match.options for glob in entry.lstrip("!").split("|")]
            assert all(map(everything.has, globs)), issue.id
            assert set(match.modules) <= set(MODULES), issue.id


@pytest.mark.parametrize("pattern", ["chekpoint", "checkpoint|chekpoint:*"])
def test_a_pattern_that_matches_no_option_is_an_error(pattern):
    with pytest.raises(LookupError, match="chekpoint"):
        Row("Linear", "bf16").has(pattern)
