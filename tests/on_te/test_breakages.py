"""What a new TE might break ends in a red run, and never in a skip. Each test edits a copy of TE.

They need `ci/te-on-cpu 2.21.0 tests/on_te`.
"""

import json
import re

import pytest

from support import ROOT, needs_newest_te

pytestmark = needs_newest_te

WORKED = "this worked in TE 2.21"
A_PASSING_ROW = "--row=Linear-bf16"
REFUSE_OFFLOAD = (
    "module/linear.py",
    r"(?m)^    cpu_offloading = args.cpu_offloading\n",
    r"\g<0>    if args.fp8 and cpu_offloading:\n"
    r'        raise NotImplementedError("CPU offload is not supported with FP8")\n',
)
RENAME_AN_ARGUMENT = ("module/linear.py", "save_original_input", "keep_original_input")


def outcomes(run):
    return [check.outcome for check in run.checks]


def test_a_reworded_docstring_hides_no_zero_gradient(run):
    edits = [
        ("module/layernorm_mlp.py", "'gelu'", '"gelu"'),
        ("module/linear.py", r"(?m)^( +)dgrad = gemm_out$", r"\1dgrad = gemm_out * 0"),
    ]
    done = run(edits, "-m", "grid", "--row=Linear-current", "--row=LayerNormMLP-current")
    assert (done.status, outcomes(done)) == (1, ["failed", "passed"]), done.output
    assert "grad(input), gain: got 0" in done.output


@pytest.mark.parametrize(
    ("edit", "row", "cause"),
    [
        (REFUSE_OFFLOAD, "get_cpu_offload_context", "CPU offload is not supported with FP8"),
        (RENAME_AN_ARGUMENT, "save_original_input", "this TE lacks Linear(save_original_input)"),
    ],
    ids=["refused", "renamed"],
)
def test_what_worked_before_and_is_gone_fails(run, edit, row, cause):
    committed = (ROOT / "suite/te_conformance/spec/grid_rows.txt").read_text().split()
    longer = next(r for r in reversed(committed) if r.startswith("Linear-current-") and row in r)
    done = run([edit], "-m", "grid", A_PASSING_ROW, f"--row={longer}")
    assert (done.status, outcomes(done)) == (1, ["passed", "failed"]), done.output
    for text in (done.output, done.checks[1].message):
        assert (cause in text, WORKED in text, f"--row=Linear-current-{row}\n" in text) == (
            True,
        ) * 3


def test_a_site_lists_what_its_build_leaves_out(run, tmp_path):
    (tmp_path / "site.toml").write_text("""
        version = 1
        [[unsupported]]
        lacks = ["Linear(save_original_input)"]
        [[unsupported]]
        options = ["get_cpu_offload_context"]
        message = "offload is not supported"
    """)
    rows = [f"--row=Linear-current-{o}" for o in ("save_original_input", "get_cpu_offload_context")]
    listed = f"--unsupported={tmp_path}/site.toml"
    done = run([REFUSE_OFFLOAD, RENAME_AN_ARGUMENT], "-m", "grid", A_PASSING_ROW, *rows, listed)
    assert (done.status, outcomes(done)) == (0, ["passed", "skipped", "skipped"]), done.output


def test_an_error_of_the_compiled_part_is_no_refusal(run):
    """On a GPU it has no frame of its own, so it seems to come from TE's Python."""
    error = "cublaslt_gemm.cu:333 in function cublas_gemm: GEMM inputs have incompatible dimensions"
    edit = (
        "cpp_extensions/gemm.py",
        r"(?m)^( +).* = tex\.generic_gemm\(",
        rf'\1if "MXFP8" in type(A).__name__:\n\1    raise RuntimeError("{error}")\n\g<0>',
    )
    checks = "test_grid[ or (test_fp8_linear and plain and mxfp8)"
    done = run([edit], "-k", checks, A_PASSING_ROW, "--row=Linear-mxfp8")
    assert (done.status, outcomes(done)) == (1, ["passed", "failed", "failed"]), done.output
    assert [error in check.message for check in done.checks] == [False, True, True]
    assert WORKED in done.checks[2].message


def test_a_lost_function_recipe_or_gate_fails(run):
    edits = [
        ("router.py", "def fused_moe_aux_loss", "def renamed"),
        ("__init__.py", r"\Z", "from ..common import recipe\ndel recipe.NVFP4BlockScaling\n"),
        (
            "quantization.py",
            r"(?m)^def _compute_mxfp8_support.*",
            r'\g<0>\n    return False, "No."',
        ),
    ]
    checks = "test_grid[ or test_the_auxiliary_loss"
    rows = (A_PASSING_ROW, "--row=Linear-mxfp8", "--row=Linear-nvfp4")
    done = run(edits, "--card=b200", "-k", checks, *rows)
    assert (done.status, set(outcomes(done)[1:])) == (1, {"failed"}), done.output
    messages = "\n".join(check.message for check in done.checks)
    for cause in ("No.", "lacks NVFP4BlockScaling", "lacks fused_moe_aux_loss"):
        assert cause in messages


@pytest.mark.parametrize(
    ("declined", "status", "message"),
    [
        ("True", 1, "TE declines fused attention even for a plain causal call in BF16"),
        ("qkv_format == 'thd'", 0, "): TE declines fused attention for this case"),
    ],
    ids=["always", "one case"],
)
def test_cudnn_may_decline_a_case_but_not_all(run, declined, status, message):
    edit = (
        "attention/dot_product_attention/utils.py",
        r"(?m)^    # Filter: cuDNN support\n",
        rf"    use_fused_attention = use_fused_attention and not ({declined})\n",
    )
    checks = "test_attention_call and (te-fused-packed- or te-unfused-deepseek-)"
    done = run([edit], "--card=h100", "-k", checks)
    assert (done.status, message in done.output) == (status, True), done.output


def test_a_job_cannot_run_with_an_option_that_te_refuses(run, tmp_path):
    """The stock rows skip this pair, which is listed."""
    layer = {"name": "up", "module": "Linear", "in_features": 64, "out_features": 96, "tokens": 32}
    layer |= {"recipe": "delayed", "options": {"save_original_input": True}}
    model = {"format": "te-conformance model", "version": 1, "name": "ours", "layers": [layer]}
    (tmp_path / "ours.json").write_text(json.dumps(model))
    done = run([], "-m", "model", f"--model={tmp_path}/ours.json")
    assert done.status == 1, done.output
    assert re.search("your job cannot run on this TE: .*save_original_input", done.output)
