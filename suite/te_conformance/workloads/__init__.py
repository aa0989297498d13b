"""What the targets are given to do: seeded tensors, a GPT and its task."""
