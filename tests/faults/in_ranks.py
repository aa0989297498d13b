"""Faults that only several ranks can show."""

from unittest import mock

from faults.fault import KERNELS, TE_PYTHON, fault

_TE = "transformer_engine.pytorch"
_SHARDED = "test_sharded_training_equals_one_rank"


@fault(KERNELS, "te_stand_in.blocks:reduce_amax", _SHARDED)
def shards_cast_with_their_own_amax(reduce, amax, quantizer):
    """A cast does not reduce its amax, so gathered shards have different scales"""


@fault(KERNELS, "transformer_engine_torch:swap_first_dims", _SHARDED)
def gathered_blocks_stay_interleaved(swap, x, out=None):
    """After an all-gather, block scales and transposed data stay in the order of the ranks"""
    swapped = swap(x, out)
    return swapped.copy_(x.view_as(swapped))


@fault(TE_PYTHON, f"{_TE}.tensor.float8_tensor:Float8Tensor.fsdp_post_all_gather", _SHARDED)
def fsdp_keeps_its_first_scale(finish, shard, *args, out=None):
    """A weight that FSDP2 gathers keeps the scale of its first gather"""
    gathered, buffers = finish(shard, *args, out=out)
    gathered._scale_inv = gathered._scale_inv.clone()
    return gathered, buffers


@fault(
    TE_PYTHON,
    f"{_TE}.tensor.utils:cast_master_weights_to_fp8",
    "test_gathered_fp8_parameters_equal_one_ranks",
)
def master_shards_keep_their_own_amax(cast, *args, **options):
    """Each rank casts its stretch of a master weight with the amax of that stretch"""
    with mock.patch("torch.distributed.all_reduce"):
        return cast(*args, **options)


@fault(
    TE_PYTHON,
    f"{_TE}.quantization:FP8GlobalStateManager.autocast_enter",
    "test_amax_is_reduced_over_its_group_alone",
)
def amax_group_ignored(enter, **options):
    """amax is reduced over all ranks, whatever the group"""
    enter(**options | {"fp8_group": None})
