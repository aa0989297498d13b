"""Checks that FP8 training with NVIDIA Transformer Engine is correct and as fast as it was."""

__version__ = "0.3.0"
