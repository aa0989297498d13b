"""Our Llama-style model and its training step are megatron-core's, given the same weights.

It needs the `megatron` extra: `ci/te-on-cpu VERSION --card=h100 tests/clients`.
"""

import pickle
import re
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

if not torch.cuda.is_available():
    pytest.skip("Megatron needs a GPU, or a simulated one", allow_module_level=True)

import megatron_client as client
from megatron.core.tensor_parallel import vocab_parallel_cross_entropy

from te_conformance.targets.te import TeTarget
from te_conformance.workloads.language import megatron, sequences

SIZE = replace(megatron.RESUMED, batch=client.BATCH)
RECOMPUTE = {
    "recompute_granularity": "full",
    "recompute_method": "block",
    "recompute_num_layers": 1,
}
OUR_NAMES = {
    r"embedding\.word_embeddings\.weight": "tokens",
    r"output_layer\.weight": "head",
    "final_layernorm": "norm",
    r"decoder\.|mlp\.|linear_|self_": "",
}


@pytest.fixture
def te():
    target = TeTarget(torch.device("cuda", 0))
    target.reset()
    with target.repeatable({}):
        yield target


def by_our_names(pairs):
    def ours(name):
        for pattern, replacement in OUR_NAMES.items():
            name = re.sub(pattern, replacement, name)
        return name

    return {ours(name): value for name, value in pairs}


@pytest.mark.parametrize("recipe", ["delayed", "tensorwise", "blockwise"])
def test_the_client_learns_its_batch(te, recipe, capsys):
    client.main(recipe)
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", capsys.readouterr().out)]
    assert len(losses) == client.STEPS
    assert losses[-1] < losses[0] - 1


def parameters(model):
    return by_our_names((name, p) for name, p in model.named_parameters() if p.numel())


def record(te, model, batches):
    """Megatron's state before its first step, and after each."""
    trainer = client.Trainer(model)

    def state(loss=None):
        named, scaling = parameters(model).items(), by_our_names(te.scaling_state(model).items())
        return SimpleNamespace(
            loss=loss,
            # The `clone` of an FP8 tensor would share its scale, which each step overwrites.
            weights={name: pickle.loads(pickle.dumps(p.detach())) for name, p in named},
            masters={name: p.main_param.clone() for name, p in named},
            gradients={name: p.main_grad.clone() for name, p in named},
            amaxes={name: operand.history.clone() for name, operand in scaling.items()},
        )

    return [state(), *(state(trainer.step(batch).item()) for batch in batches)]


@pytest.mark.parametrize(
    ("recipe", "options", "setup"),
    [("delayed", {}, megatron.LLAMA_DELAYED), ("tensorwise", RECOMPUTE, megatron.LLAMA_CURRENT)],
    ids=["delayed", "current"],
)
def test_our_gradients_are_megatrons_bit_for_bit(te, recipe, options, setup):
    generator = torch.Generator().manual_seed(0)
    batches = [sequences.draw(SIZE.batch, SIZE.length + 1, generator).cuda() for _ in range(4)]
    with client.one_process():
        start, *steps = record(te, client.llama(recipe, **options), batches)
        te.reset()  # Each FP8 region would update the delayed scales of both models.
        model = megatron.MegatronGPT(te, SIZE, setup, seed=0)
        model.cross_entropy = vocab_parallel_cross_entropy
        trainer = megatron.MegatronTrainer(model)
        shards = dict(zip(trainer.weights(), trainer.masters.shards, strict=True))
        assert shards.keys() == start.weights.keys()
        with torch.no_grad():
            for name, shard in shards.items():
                shard.parameter.copy_(start.weights[name])
                shard.master.copy_(start.masters[name])
        for name, operand in te.scaling_state(model).items():
            operand.history.copy_(start.amaxes[name])

        for batch, wanted in zip(batches, steps, strict=True):
            assert trainer.step(batch).item() == pytest.approx(wanted.loss, rel=1e-6)
            for name, shard in shards.items():
                assert wanted.gradients[name].any(), name
                assert torch.equal(shard.parameter.main_grad, wanted.gradients[name]), name
                # The gradients' norm is summed in another order, and FP8 would amplify those bits.
                assert (shard.master - wanted.masters[name]).abs().max() < 1e-7, name
                shard.master.copy_(wanted.masters[name])
            trainer.masters.write_back()
