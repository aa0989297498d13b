"""Judges a row of the grid against its plain run, and that against the float64 reference."""

from collections.abc import Iterator
from contextlib import nullcontext, suppress
from dataclasses import replace

import torch
from torch import Tensor

from te_conformance.judge.exactly import same_bits
from te_conformance.judge.measure import Measure
from te_conformance.judge.modules import judge_module
from te_conformance.judge.statistically import judge_same_casts
from te_conformance.judge.sums import judge_sum
from te_conformance.reference.arithmetic import Exact, Ideal
from te_conformance.reference.layers import LayerFormula
from te_conformance.reference.modules import Formulas
from te_conformance.spec import LayerNormMLP, Linear, ModuleSpec, Norm, TransformerLayer
from te_conformance.spec.grid import Row
from te_conformance.spec.layers import Layer
from te_conformance.spec.models import SizedRow
from te_conformance.spec.options import ATTENDING, DROPOUT, GROUPED, NORMS
from te_conformance.spec.patterns import names
from te_conformance.store.results import UNREPEATED
from te_conformance.targets.base import Parts
from te_conformance.workloads.grid.blocks import HEADS, OUT, WIDTH, Block, gaussian, tokens_of
from te_conformance.workloads.grid.model import fill, gradient_of, new_block
from te_conformance.workloads.grid.sized import SampledTraining, split_k_slack
from te_conformance.workloads.grid.training import Trace, Training
from te_conformance.workloads.grid.use import STEPS
from te_conformance.workloads.grid.uses import uses_of
from te_conformance.workloads.grid.uses.calling import amp
from te_conformance.workloads.update.master_weights import one_rank

# The statistics of rounding noise say little about fewer elements.
FEWEST_ELEMENTS = 16
ONE_GEMM = ("Linear", "ops.Linear", *GROUPED)


def judge_row(target: Parts, row: Row, seed: int) -> Iterator[Measure]:
    """If the row raises, what it has computed until then is judged first."""
    for backend in (name.partition(":")[2] for name in row.names if name.startswith("backend:")):
        with target.attention_backend(backend), torch.compiler.set_stance("force_eager"):
            yield from _against_the_reference(target, row.plain, seed)
        return
    sized = isinstance(row, SizedRow)  # Too large for a whole float64 pass.
    training = SampledTraining if sized else Training

    def judged(got: Trace) -> list[Measure]:
        wanted = training(target, row.plain, seed, accumulate=False).run()
        tied = [] if sized else _against_the_reference(target, row.plain, seed)
        return [*tied, *_against_the_plain_run(row, got, wanted), *got.invariants]

    with (
        target.repeatable(row.merged("switches")),
        one_rank() if row.has("tp_group") else nullcontext(),
    ):
        run = training(target, row, seed)
        try:
            run.run()
        except Exception:
            with suppress(Exception):  # The plain run may raise in the same way.
                yield from judged(run.trace) if run.trace.results else ()
            raise
        yield from judged(run.trace)


def judge_repeat(target: Parts, row: Row, seed: int) -> list[Measure]:
    """Trains twice in the very same way."""
    training = SampledTraining if isinstance(row, SizedRow) else Training
    with target.repeatable(row.merged("switches")):
        first, second = (training(target, row, seed, False).run().tensors for _ in range(2))
    return [
        _same_bits_or_distance(f"{UNREPEATED}: {name}", tensor, second[name], "nothing was changed")
        for name, tensor in first.items()
    ]


def _same_bits_or_distance(name: str, got: Tensor, wanted: Tensor, why: str) -> Measure:
    """The distance tells a changed rounding from a wrong result. It is not judged."""
    measure = same_bits(name, got, wanted, why)
    if measure.passed or got.shape != wanted.shape:
        return measure
    got, wanted = got.detach().cpu().double(), wanted.detach().cpu().double()
    distance = ((got - wanted).norm() / torch.maximum(got.norm(), wanted.norm())).item()
    apart = f"the two runs are {distance:.2g} of their norm apart"
    return replace(measure, where=f"{measure.where}; {apart}")


def _against_the_plain_run(row: Row, got: Trace, wanted: Trace) -> Iterator[Measure]:
    varied = ", ".join(name for name in row.options if name not in row.plain.names)
    why = f"{varied or 'running it again'} must not change this"
    yield from {**wanted.absent, **got.absent}.values()
    for name, result in got.results.items():
        yield _same_bits_or_distance(name, result, wanted.results[name], why)
    reordered = any(option.changes == "sums" for option in row.chosen)
    for name, terms in got.gradients.items():
        if name in got.absent or name in wanted.absent:
            continue
        if len(wanted.gradients[name]) > 1 or reordered:
            measure = judge_sum(name, terms, wanted.gradients[name], row.precision.dtype)
            yield replace(measure, high=measure.high + split_k_slack(row))
        else:
            yield _same_bits_or_distance(name, terms[0], wanted.gradients[name][0], why)
    omitted = [pattern for option in row.chosen for pattern in option.omits]
    omitted += [f"* after step {step}" for step in range(got.finished_steps, STEPS)]
    for name, state in wanted.scales.items():
        if not any(names(f"{pattern}*", name) for pattern in omitted):
            yield _same_bits_or_distance(name, got.scales.get(name, torch.empty(0, 0)), state, why)
    tensors = [*got.results.values(), *(t for terms in got.gradients.values() for t in terms)]
    broken = sum(not tensor.isfinite().all() for tensor in tensors)
    yield Measure("results that are not finite", broken, "all inputs are finite and small", high=0)


def _against_the_reference(target: Parts, row: Row, seed: int) -> list[Measure]:
    """One block and one batch, without dropout, and with delayed scales that have settled."""
    target.reset()
    block = new_block(target, row, uses_of(target, row)).train(not row.has(DROPOUT))
    weights, parts = block.draw(seed), block.parts()
    for name, values in weights.items():
        fill(parts[name], values)
    x = gaussian((*tokens_of(row, 2), WIDTH), seed).to(row.precision.dtype)

    for _ in range(1 + 2 * (row.recipe == "delayed")):
        block.zero_grad()
        leaf = x.to(target.device).detach().requires_grad_()
        with amp(target, row), target.autocast(row.precision.recipe):
            y = block.joined(block.module(leaf, **block.arguments(leaf)))
        dy = gaussian(y.shape, seed + 1).to(row.precision.dtype)
        y.backward(dy.to(target.device))
    got = {"output": y.detach(), "grad(input)": gradient_of(leaf, "the input")}
    for name in weights:
        got[f"grad({name})"] = torch.cat([gradient_of(part, name) for part in parts[name]])

    exact, ideal = (_solve(block, weights, x, dy, a) for a in (Exact(), Ideal(row.precision)))
    exact = {name: t for name, t in exact.items() if t.numel() >= FEWEST_ELEMENTS}
    got = {name: t.to("cpu", row.precision.dtype) for name, t in got.items()}
    precision = row.precision.unquantized if row.module in NORMS else row.precision
    spec = nearest_spec(row)
    measures = judge_module(spec, precision, got, exact, ideal)
    if row.module in ONE_GEMM and precision.recipe and not row.has("fp8_output"):
        measures.append(judge_same_casts("output", *(t["output"] for t in (got, exact, ideal))))
    return measures


def _solve(
    block: Block, weights: dict[str, Tensor], x: Tensor, dy: Tensor, arithmetic: Exact
) -> dict[str, Tensor]:
    leaves = {name: t.double().requires_grad_() for name, t in ({"input": x} | weights).items()}
    layer = Layer(block.row.module, block.init, block.arguments(leaves["input"]))
    reference = LayerFormula(Formulas(leaves, arithmetic), layer)
    y = block.joined(reference.outputs(leaves["input"]))
    gradients = torch.autograd.grad(y, list(leaves.values()), dy.double())
    named = zip(leaves, gradients, strict=True)
    return {"output": y.detach()} | {f"grad({name})": arithmetic.store(t) for name, t in named}


def nearest_spec(row: Row) -> ModuleSpec:
    """The judge reads from it how many GEMMs add their hardware's errors."""
    activation = row.merged("init").get("activation", "gelu")
    if row.module in ATTENDING:
        return TransformerLayer(WIDTH, OUT, HEADS, activation=activation)
    if row.module in ("LayerNormMLP", "ops.Sequential"):
        return LayerNormMLP(WIDTH, OUT, activation=activation)
    return Norm(WIDTH) if row.module in NORMS else Linear(WIDTH, OUT)
