"""The rows of the grid: a module with some options, trained in one of many ways."""
