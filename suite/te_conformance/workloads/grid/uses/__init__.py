"""Which options of a row are uses, and the order in which their hooks run."""

from te_conformance.spec.grid import Row
from te_conformance.spec.options import DROPOUT
from te_conformance.targets.base import Parts
from te_conformance.workloads.grid.use import Use
from te_conformance.workloads.grid.uses import batches, building, calling, parameters, steps

# The order is behaviour. Earlier hooks run first, and later wrappers enclose earlier ones.
USES: dict[str, type[Use]] = {
    "Module.to": building.Moved,
    "device:meta": building.Deferred,
    "qkv_format:thd|moe_permute|parallel_cross_entropy": building.Staged,
    "init_method": building.InitMethod,
    "called_twice": building.CalledTwice,
    "deepcopy": building.Copied,
    "tied_weights": building.Tied,
    "frozen:*": parameters.Frozen,
    "fuse_wgrad_accumulation*": parameters.MainGrad,
    "quantized_model_init*": parameters.Quantized,
    "FusedAdam": parameters.WrittenByAdam,
    "cast_master_weights_to_fp8": parameters.CastFromMasters,
    "quantized_model_init:raw_update": parameters.RawUpdate,
    "batch_size_changes": batches.ChangingSize,
    "tokens:2048": batches.Large,
    "input:2d": batches.Flat,
    "input:strided": batches.Strided,
    "input_without_grad": batches.WithoutGradient,
    "microbatches": batches.Microbatches,
    "empty_input": batches.Empty,
    "forwards_first": batches.ForwardsFirst,
    "is_first_microbatch": calling.CachedWeights,
    "idle_expert": calling.IdleExpert,
    "checkpoint": calling.Checkpoint,
    "checkpoint:keywords": calling.CheckpointByKeywords,
    "checkpoint:nested": calling.NestedCheckpoint,
    "checkpoint:around_autocast": calling.CheckpointAroundAutocast,
    "get_cpu_offload_context": calling.Offload,
    "autocast:per_block": calling.AutocastPerBlock,
    "delay_wgrad_compute": calling.DelayedWeightGradients,
    "torch.autocast": calling.TorchAutocast,
    DROPOUT: calling.Dropout,
    "resume*": steps.Resume,
    "deepcopy:after_training": steps.CopiedAfterTraining,
    "make_graphed_callables": steps.Graphs,
    "another_recipe": steps.AnotherRecipe,
    "no_grad*|inference_mode": steps.Evaluation,
}


def kinds_of(row: Row) -> list[type[Use]]:
    return [kind for pattern, kind in USES.items() if row.has(pattern)]


def uses_of(target: Parts, row: Row) -> list[Use]:
    return [kind(target, row) for kind in kinds_of(row)]
