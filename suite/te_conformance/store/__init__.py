"""The files that the suite reads and writes. It loads without torch."""
