"""The reference's formulas, against PyTorch's own modules."""

import pytest
import torch
import torch.nn.functional as F

from te_conformance.reference.arithmetic import Exact
from te_conformance.reference.modules import ACTIVATIONS
from te_conformance.spec import TransformerLayer
from te_conformance.workloads.modules.problems import Data, draw


@pytest.mark.parametrize("mask", ["causal", "no_mask", "padding"])
def test_layer_equals_torch_transformer_encoder_layer(mask):
    spec = TransformerLayer(32, 48, heads=4, mask=mask)
    problem = draw(spec, torch.float64, (16, 3), Data(), seed=0)
    theirs = torch.nn.TransformerEncoderLayer(
        32, 4, 48, 0.0, lambda x: F.gelu(x, approximate="tanh"), norm_first=True
    ).double()
    w, qkv = problem.weights, "self_attention.layernorm_qkv."
    names = {
        "norm1.": qkv + "layer_norm_",
        "self_attn.out_proj.": "self_attention.proj.",
        "norm2.": "layernorm_mlp.layer_norm_",
        "linear1.": "layernorm_mlp.fc1_",
        "linear2.": "layernorm_mlp.fc2_",
    }
    state = {}
    for kind in ("weight", "bias"):
        state |= {their + kind: w[our + kind] for their, our in names.items()}
        parts = [w[f"{qkv}{part}_{kind}"] for part in ("query", "key", "value")]
        state[f"self_attn.in_proj_{kind}"] = torch.cat(parts)
    theirs.load_state_dict(state)

    x = problem.x.clone().requires_grad_()
    future = torch.ones(16, 16, dtype=torch.bool).triu(1) if mask == "causal" else None
    y = theirs(x, future, problem.padding)
    y.backward(problem.dy)
    ours, real = problem.solve(Exact()), problem.dy != 0
    torch.testing.assert_close(ours["output"][real], y.detach()[real])
    torch.testing.assert_close(ours["grad(input)"], x.grad)
    torch.testing.assert_close(ours["grad(layernorm_mlp.fc1_weight)"], theirs.linear1.weight.grad)


@pytest.mark.parametrize(
    ("name", "theirs"),
    [("swiglu", F.silu), ("relu", F.relu), ("qgelu", lambda x: x * torch.sigmoid(1.702 * x))],
)
def test_activations(name, theirs):
    x = torch.linspace(-8, 8, 101, dtype=torch.float64)
    torch.testing.assert_close(ACTIVATIONS[name](x), theirs(x))
