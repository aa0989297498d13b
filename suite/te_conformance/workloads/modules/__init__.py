"""One forward and backward pass of a module or a function, and short stacks of modules."""
