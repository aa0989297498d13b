"""One forward and backward pass of a module or a function, and a small network."""
