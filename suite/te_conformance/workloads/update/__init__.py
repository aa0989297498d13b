"""Optimizers, master weights and quantized parameters."""
