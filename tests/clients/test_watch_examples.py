"""The examples of docs/loss-spikes.md name the layer and the step that they spoil."""

import os
import runpy
from unittest import mock

import pytest
import torch

from support import ROOT


@pytest.mark.skipif(not torch.cuda.is_available(), reason="they need a GPU, or a simulated one")
@pytest.mark.parametrize(
    ("trainer", "layer"), [("accelerate", "0"), ("megatron", "decoder.layers.1.mlp.linear_fc1")]
)
def test_the_first_finding_is_the_planted_one(trainer, layer, capsys):
    with mock.patch.dict(os.environ):
        runpy.run_path(str(ROOT / f"examples/watch_{trainer}.py"))
    findings = capsys.readouterr().out.splitlines()
    assert findings[0].startswith(f"{layer}: stale scale in step 5 (input"), findings
