"""The words in which `capture` describes a job, and known issues the jobs that meet them.

A module's arguments are words too, spelled as in the grid: `bias:False`, `delay_wgrad_compute`. So
are its recipe and the job's `NVTE_*` variables.
"""

from te_conformance.spec.options import GEMMS, NORMS

GROUPS = {
    "layer": GEMMS,
    "norm": NORMS,
    "ops": ("ops.Linear", "ops.BasicLinear", "ops.GroupedLinear"),
}

LATER = {
    "no_grad": "you evaluate in FP8",
    "inference_mode": "you evaluate under torch.inference_mode()",
    "no_grad:unquantized": "you evaluate outside FP8",
    "no_grad:before_update": "you evaluate between a backward pass and its update",
    "state_dict": "you save a checkpoint",
    "state_dict:after_unquantized": "you evaluate outside FP8 before saving",
    "resume": "you load a checkpoint",
    "resume:before_first_pass": "you load unquantized weights into shards before the first pass",
    "copied": "you deep-copy or pickle the model",
    "deepcopy": "you run a deep copy of the model",
    "deepcopy:after_training": "you run a deep copy that was made during training",
    "clone": "you keep a clone of a quantized parameter",
    "calibrating": "you calibrate",
    "another_recipe": "you change the recipe",
    "another_margin": "you change the margin",
    "back_to_delayed": "you change from delayed scaling to another recipe and back",
}
"""What jobs do after the few steps that a capture sees, so that none can rule it out."""

OF_THE_STEP = {
    "trained": "it is trained",
    "cached_in_evaluation": "it first caches its weight in an evaluation",
    "inference_mode:first": "it is evaluated under torch.inference_mode() before the first step",
    "unquantized_first": "its first pass is outside FP8",
    "called_twice": "one autocast region calls it twice",
    "tied_weights": "it shares a parameter",
    "device:meta": "it is built on the meta device",
    "checkpoint:nested": "it is inside two levels of te.checkpoint",
    "checkpoint:keywords": "te.checkpoint gets its tensors by keyword",
    "checkpoint:of_ops_alone": "te.checkpoint gets a module that holds only te.ops",
    "frozen:bias": "its bias is frozen",
    "trained_vectors": "it trains a bias or a norm",
    "fresh_gradients": "a backward pass starts with its gradients set to None",
    "saved_tensor_hooks": "it runs under saved-tensor hooks",
    "main_grad": "the trainer moves every gradient to main_grad",
    "main_grad:narrow": "main_grad has the activations' dtype",
    "FusedAdam": "FusedAdam updates its quantized parameters directly",
    "quantized_model_init:raw_update": "the trainer replaces its parameters' FP8 bytes",
    "cast_master_weights_to_fp8": "the trainer calls cast_master_weights_to_fp8",
    "post_all_gather_processing": "the trainer calls post_all_gather_processing",
    "tensor_parallel": "it is tensor-parallel",
    "context_parallel": "it is context-parallel",
    "other_gpu": "its GPU is not the current one",
    "several_gpus": "its process uses several GPUs",
    "debug_features": "TE's debug features are on",
    "sharded": "FSDP2 shards it",
    "fsdp2": "FSDP2 shards its quantized parameters",
    "fsdp2:no_reshard": "reshard_after_forward is off",
    "fsdp2:one_block": "a shard is at most 128 by 128",
    "several_ranks": "there are several shards",
    "partial_blocks": "a rank's tokens are not a multiple of 128",
    "partial_tiles": "its input width is not a multiple of 64",
    "2^31_elements": "a tensor has 2^31 elements or more",
    "input:2d": "its input has two axes",
    "input:strided": "its input is not contiguous",
    "gradient:strided": "its incoming gradient is not contiguous",
    "requires_grad": "its input needs a gradient",
    "next_to:norm_or_activation": "it is next to a norm or an activation",
    "next_to:Quantize": "it is next to te.ops.Quantize",
    "next_to:AddExtraInput": "it is next to an in-place AddExtraInput",
    "backend:fused": "it takes cuDNN's backend",
    "backend:unfused": "it takes the unfused backend",
    "more_queries_than_keys": "it has more queries than keys",
    "gaps": "there is padding between packed sequences",
    "qk_norm:wider": "its query and key norms are wider than its weights",
    "fused": "it is fused",
    "start_positions": "it is given start_positions",
    "reduce_loss": "it reduces the loss",
    "label_smoothing": "it smooths the labels",
    "ignore_idx": "it is given ignore_idx",
    "split_vocabulary": "the vocabulary is split over ranks",
    "large_vocabulary": "a rank has more than 32768 logits",
    "logits:bfloat16": "the logits are BF16",
    "logits:sliced": "the logits are a slice",
    "logits:transposed": "the logits are transposed",
    "labels:sliced": "the labels are a slice",
    "weighted_tokens": "the tokens' losses are masked or weighted",
    "equal_tokens": "the tokens' losses count equally",
    "map_type:index": "it has an index map",
    "only_probs_require_grad": "its probabilities need a gradient and its tokens do not",
    "many_experts": "there are more than 32 experts",
    "no_shard": "a rank owns no shard",
    "empty_last_tensor": "the last tensor of a list is empty",
    "empty_group": "a group has no parameter",
    "several_groups": "it has several groups",
    "capturable": "it is capturable",
    "master_weights": "it keeps master weights",
    "fp8_moments": "its moments are FP8",
    "grad_scaler": "it runs under a GradScaler",
    "momentum": "it has momentum",
    "missing_gradient": "a parameter has no gradient",
    "late_first_gradient": "a parameter gets its first gradient late",
}
"""What only a model file of version 2 tells."""

OF_EXPERTS = (
    *("fused_topk_with_score_function", "fused_compute_score_for_moe_aux_loss"),
    *("moe_permute", "moe_permute_with_probs", "moe_permute_and_pad_with_probs", "moe_unpermute"),
)
FUNCTIONS = (
    *("FusedAdam", "FusedSGD", "multi_tensor_applier", "cast_master_weights_to_fp8"),
    *("parallel_cross_entropy", "apply_rotary_pos_emb", "RotaryPositionEmbedding", *OF_EXPERTS),
)
"""What else it alone tells that a job calls."""

OF_THE_ARCHITECTURE = ("bias:", "normalization:", "activation:", "params_dtype:")
"""The starts of the words that a Hugging Face config decides."""
