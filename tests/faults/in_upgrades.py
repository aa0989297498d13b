"""Faults of the stack that records or replays. A replay's recording is made without them."""

import math

from faults.fault import KERNELS, SCALED_MM, TE_PYTHON, fault

RECORDS = "test_a_checkpoint_and_its_next_steps_are_recorded"
REPLAYS = "test_a_recorded_checkpoint_loads_and_goes_on_alike"


@fault(SCALED_MM, "torch:_scaled_mm", RECORDS)
def nan_in_a_recording(mm, *operands, **options):
    """The first element of each product is NaN, while recording"""
    result = mm(*operands, **options)
    result[0, 0] = math.nan
    return result


@fault(KERNELS, "te_stand_in.gemm:product", REPLAYS)
def gradient_moved_by_an_upgrade(product, A, transa, B, transb, fast):
    """Weight gradients are 1% larger than when they were recorded"""
    return product(A, transa, B, transb, fast) * (1.01 if transb else 1)


@fault(TE_PYTHON, "transformer_engine.pytorch.optimizers:FusedAdam.load_state_dict", REPLAYS)
def step_count_lost_by_an_upgrade(load, optimizer, state):
    """FusedAdam loads a recorded state without its count of steps"""
    load(optimizer, state)
    for group in optimizer.param_groups:
        group["step"] = 0
