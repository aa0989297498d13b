"""Small language models, their loss and their training task."""
