"""What is no layer is listed, and what did not run is told from what ran elsewhere."""

import pytest
import torch
import torch.nn.functional as F
from audited import WIDTH, batches, chain, loss, plan_of
from torch import nn

from te_conformance.audit import Budget, table, verify
from te_conformance.audit.trials import Trials


class Product(nn.Module):
    def __init__(self, multiply):
        super().__init__()
        self.matrix, self.multiply = nn.Parameter(torch.randn(WIDTH, WIDTH) / 8), multiply

    def forward(self, x):
        return self.multiply(x, self.matrix)


def beside_a_layer(multiply):
    return nn.Sequential(nn.Linear(WIDTH, WIDTH), Product(multiply))


def others(model):
    return table.others(Trials(model, batches(1), loss, Budget()).census)[1:]


@pytest.mark.parametrize(
    "multiply",
    [
        F.linear,
        lambda x, w: torch.einsum("ri,io->ro", x, w),
        lambda x, w: x @ (2 * w.bfloat16()).float().T,
        lambda x, w: F.conv1d(x[..., None], w[..., None])[..., 0],
    ],
)
def test_a_weight_gemm_outside_the_layers_is_listed_and_lowers_the_fp8_share(multiply):
    model = beside_a_layer(multiply)
    assert others(model) == [["1", "by a weight", "50.0% of weight GEMMs"]]
    got = verify(model, batches(1), loss, plan_of({"0": "fp8_current"}), target="torch")
    assert got.fp8_share == 0.5


@pytest.mark.parametrize(
    ("multiply", "share"),
    [
        (lambda x, w: x @ (w + x), "50.0%"),
        (lambda x, w: x @ F.embedding(torch.arange(WIDTH), w), "50.0%"),
        (lambda x, w: F.scaled_dot_product_attention(*[(x * w)[None, None]] * 3)[0, 0], "66.7%"),
    ],
)
def test_products_of_activations_are_listed_apart(multiply, share):
    assert others(beside_a_layer(multiply)) == [["1", "activations", f"{share} of all products"]]


def test_pytorchs_own_attention_is_listed():
    block = nn.TransformerEncoderLayer(WIDTH, 2, 2 * WIDTH, batch_first=True).eval()
    model = nn.Sequential(nn.Unflatten(0, (4, 16)), block, nn.Flatten(0, 1))
    assert others(model)[0] == ["*.self_attn", "by a weight", "50.0% of weight GEMMs"]


def test_a_kernel_that_bypasses_pytorch_is_named():
    model = beside_a_layer(lambda x, w: x + (x.detach().numpy() @ w.detach().numpy()).sum())
    assert [row[:2] for row in others(model)] == [["1", "perhaps"]]


class Routed(nn.Module):
    def __init__(self, run):
        super().__init__()
        self.experts, self.run = chain(2)[::2], run

    def forward(self, x):
        return self.run(x, *self.experts)


@pytest.mark.parametrize(
    ("run", "first", "idle", "astray"),
    [
        (lambda x, a, b: a(x), "fp8_current", ["experts.2"], []),
        (lambda x, a, b: torch.cat([a(x), b(x[:0])]), "fp8_current", ["experts.2"], []),
        (lambda x, a, b: F.linear(a(x), b.weight), "fp8_current", [], ["experts.2"]),
        (lambda x, a, b: a(x), "bf16", ["experts.2"], ["experts.2"]),
    ],
    ids=["not called", "no rows", "bypassed", "no FP8 at all"],
)
def test_an_idle_expert_is_not_astray(run, first, idle, astray):
    plan = plan_of({"experts.0": first, "experts.2": "fp8_current"})
    got = verify(Routed(run), batches(1), loss, plan, target="torch")
    assert (got.idle, got.astray) == (idle, astray)
