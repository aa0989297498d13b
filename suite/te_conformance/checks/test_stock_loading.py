"""A checkpoint, loaded as a user loads it: without the switch that the `te` target sets."""

import io

import pytest
import torch

from te_conformance.judge.exactly import all_equal
from te_conformance.judge.measure import Expectations
from te_conformance.spec import DELAYED, Precision
from te_conformance.store.results import Evidence
from te_conformance.workloads.modules.network import NetworkBuilder, Trace

pytestmark = [pytest.mark.te, pytest.mark.state]

SWITCH = "NVTE_ALLOW_UNSAFE_PICKLE_EXTRA_STATE"


@pytest.mark.parametrize("precision", [DELAYED])
def test_a_plain_load_restores_the_scales_or_says_how_to(
    new_network: NetworkBuilder,
    precision: Precision,
    monkeypatch: pytest.MonkeyPatch,
    evidence: Evidence,
    expect: Expectations,
) -> None:
    trained = new_network()
    trained.train(range(2))
    saved, wanted = trained.save(), trained.scales()

    def loaded_scales() -> Trace:
        network = new_network()
        network.model.load_state_dict(torch.load(io.BytesIO(saved), "cpu", weights_only=False))
        return network.scales()

    monkeypatch.delenv(SWITCH, raising=False)
    try:
        got = loaded_scales()
    except RuntimeError as refusal:
        if SWITCH not in str(refusal):
            raise
        evidence.notes.append(
            "notice: this TE refuses delayed-scaling checkpoints. To load one that you trust, "
            f"set {SWITCH}=1, as these checks do"
        )
        monkeypatch.setenv(SWITCH, "1")
        got = loaded_scales()
    expect(*all_equal(got, wanted, "a load that is not refused restores scales and history"))
