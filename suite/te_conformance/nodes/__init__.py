"""Multi-GPU runs, node health checks and fleet analysis. Imports without torch."""
