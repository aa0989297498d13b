"""Workloads that run on the targets: seeded module inputs, a GPT and its training task."""
