"""Faults that show in a whole training step of Megatron's blocks."""

from faults.fault import TE_PYTHON, fault

_TE = "transformer_engine.pytorch"


@fault(
    TE_PYTHON,
    f"{_TE}.tensor.utils:cast_master_weights_to_fp8",
    "test_megatron_blocks_learn_the_task",
)
def fp8_parameters_never_change(cast, *args, **options):
    """Master weights do not reach the FP8 parameters"""


@fault(TE_PYTHON, f"{_TE}:Linear.forward", "test_megatron_blocks_in_fp8_track_bf16")
def fp8_output_halved_in_later_microbatches(forward, linear, x, is_first_microbatch=None):
    """After the first microbatch, a Linear with FP8 parameters gives half of its output"""
    y = forward(linear, x, is_first_microbatch=is_first_microbatch)
    return y / 2 if is_first_microbatch is False and linear.primary_weights_in_fp8 else y


@fault(
    TE_PYTHON,
    f"{_TE}.optimizers:FusedAdam.load_state_dict",
    "test_resumed_megatron_training_equals_uninterrupted",
)
def resumed_adam_counts_from_zero(load, optimizer, state):
    """FusedAdam loads its moments but not its step count, and corrects their bias again"""
    load(optimizer, state)
    for group in optimizer.param_groups:
        del group["step"]
