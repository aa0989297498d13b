"""A forecast from one batch is true of many others."""

from statistics import fmean, stdev

import pytest
import torch
import torch.nn.functional as F
from audited import WIDTH, batches, chain, loss

from te_conformance.audit import Budget, apply, harm, uniform_plan
from te_conformance.audit.forecast import forecast
from te_conformance.audit.trials import Trials

FP8 = ["fp8_current"]


def forecast_and_measured(model, batch, loss):
    trials = Trials(model, [batch], loss, Budget())
    with apply(model, uniform_plan(model, "fp32"), target="torch") as applied:
        harms = harm.estimate(trials, applied, dict.fromkeys(applied.switches, FP8), print)
        applied.set(dict.fromkeys(harms, *FP8))
        got = forecast(trials, applied.switches, sum(h["fp8_current"] for h in harms.values()))
        return got, trials.measure()[1] / trials.reference_loss - 1


def test_a_trained_models_forecast_is_steadier_than_a_measurement():
    """Labels drawn from the model's own predictions put it at its optimum."""
    model, generator = chain(2), torch.Generator().manual_seed(0)
    model[2].weight.data *= 10
    labelled = [
        (x, model(x).softmax(-1).multinomial(1, generator=generator)[:, 0])
        for x in batches(40, rows=256)
    ]

    def entropy(model, batch):
        return F.cross_entropy(model(batch[0]), batch[1])

    pairs = [forecast_and_measured(model, batch, entropy) for batch in labelled]
    forecasts, measured = zip(*pairs, strict=True)
    expected, _, noise = (sorted(values)[20] for values in zip(*forecasts, strict=True))
    assert noise == pytest.approx(stdev(measured), rel=0.35)  # Three standard errors.
    assert expected == pytest.approx(fmean(measured), abs=3 * noise / 40**0.5)
    assert sum(abs(f.error - expected) < noise / 5 for f in forecasts) >= 34  # 95% are expected.


def test_an_error_that_always_has_one_sign_does_not_cancel():
    model = chain(1)
    model[0].weight.data.fill_(0.01)[0, 0] = 1e4  # Beside it, every other weight flushes to zero.

    def others(model, x):
        return 10 + model(x.abs())[:, 1:].mean()

    got, measured = forecast_and_measured(model, batches(1)[0], others)
    assert got.error == pytest.approx(abs(measured))
    assert got.error > 0.04


def test_a_model_that_takes_another_path_is_measured_as_it_is():
    def fickle(model, x):
        in_fp32 = model[0].forward.precision == "fp32"
        return loss(model, x if in_fp32 else torch.cat([x, x]).view(-1, WIDTH))

    got, measured = forecast_and_measured(chain(1), batches(1)[0], fickle)
    assert got.error == pytest.approx(abs(measured))
