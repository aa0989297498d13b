"""Finds the layer and the step behind a loss spike in Megatron's GPT under delayed scaling.

It needs megatron-core, Transformer Engine and one GPU.
"""

import torch
from megatron.core import parallel_state
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_with_transformer_engine_spec
from megatron.core.tensor_parallel.random import model_parallel_cuda_manual_seed
from megatron.core.transformer import TransformerConfig

from te_conformance.audit import Watch

torch.manual_seed(0)
store = torch.distributed.HashStore()
torch.distributed.init_process_group("nccl", store=store, rank=0, world_size=1)
parallel_state.initialize_model_parallel()
model_parallel_cuda_manual_seed(0)
config = TransformerConfig(
    num_layers=2,
    hidden_size=128,
    num_attention_heads=4,
    bf16=True,
    params_dtype=torch.bfloat16,
    fp8="hybrid",
    fp8_recipe="delayed",
)
model = GPTModel(config, get_gpt_layer_with_transformer_engine_spec(), 96, 16).cuda().bfloat16()
optimizer = torch.optim.AdamW(model.parameters())
positions = torch.arange(16, device="cuda").expand(4, -1)

with Watch(model) as watch:
    for step in range(8):
        if step == 5:  # One channel of one norm jumps.
            model.decoder.layers[1].mlp.linear_fc1.layer_norm_weight.data[0] = 1000
        tokens = torch.randint(96, (4, 17), device="cuda")
        model.set_is_first_microbatch()
        model(tokens[:, :-1], positions, None, labels=tokens[:, 1:]).mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        watch.step()  # Once for each optimizer step, after all its microbatches.

# The cause comes first: a spike spreads to later layers, and then back through the gradients.
found = [(name, finding) for name, layer in watch.layers.items() for finding in layer.findings]
for name, finding in sorted(found, key=lambda f: (f[1].step, "gradient" in f[1].operand)):
    print(f"{name}: {finding}")
parallel_state.destroy_model_parallel()
torch.distributed.destroy_process_group()
