"""Every GPU of a node, and every node of a cluster. It loads without torch."""
