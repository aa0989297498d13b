"""Results as people read them. It loads without torch."""
