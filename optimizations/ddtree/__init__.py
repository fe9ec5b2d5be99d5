"""DDTree: the likeliest continuations as one tree, which the model checks in one pass."""
