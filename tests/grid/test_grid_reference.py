"""The grid's reference agrees with PyTorch's own attention, and its sums are judged sharply."""

import pytest
import torch
import torch.nn.functional as F

from te_conformance.judge.sums import judge_sum
from te_conformance.reference.arithmetic import Exact
from te_conformance.reference.layers import LayerFormula
from te_conformance.reference.modules import Formulas
from te_conformance.spec.layers import Layer

GENERATOR = torch.Generator().manual_seed(0)
X, QKV, PROJ, BIAS = (
    torch.randn(shape, generator=GENERATOR).double() / 2
    for shape in [(2, 8, 16), (32, 16), (16, 16), (1, 4, 8, 8)]
)
AGE = torch.arange(8)[:, None] - torch.arange(8)


@pytest.mark.parametrize(
    ("arguments", "mask"),
    [
        ({}, AGE >= 0),
        ({"window_size": (2, 0)}, (AGE >= 0) & (AGE <= 2)),
        ({"attn_mask_type": "no_mask", "window_size": (3, 1)}, (AGE >= -1) & (AGE <= 3)),
        (
            {
                "attn_mask_type": "no_mask",
                "core_attention_bias_type": "post_scale_bias",
                "core_attention_bias": BIAS,
            },
            BIAS,
        ),
    ],
)
def test_grouped_query_attention_is_pytorchs(arguments, mask):
    arguments = arguments | {"num_attention_heads": 4, "num_gqa_groups": 2, "qkv_format": "bshd"}
    formulas = Formulas({"qkv.weight": QKV, "proj.weight": PROJ}, Exact())
    reference = LayerFormula(formulas, Layer("MultiheadAttention", arguments))
    qkv = (X @ QKV.T).unflatten(-1, (8, 4)).transpose(1, 2).split([4, 2, 2], 1)
    context = F.scaled_dot_product_attention(*qkv, mask, enable_gqa=True)
    wanted = context.transpose(1, 2).flatten(2) @ PROJ.T
    torch.testing.assert_close(reference.outputs(X), [wanted])


def test_a_sum_may_be_reordered_but_not_changed():
    terms = list(torch.randn(4, 64, 64, generator=GENERATOR).bfloat16())

    def passes(total):
        return judge_sum("sum", [total], terms, torch.bfloat16).passed

    assert passes(sum(terms))
    assert passes(sum(reversed(terms)))
    assert not passes(sum(terms[1:]))
    assert not passes(sum(terms) * 1.05)
    assert not passes(sum(terms) * torch.nan)
