"""Drafting with the block for multi-token prediction that a model's own file carries."""
