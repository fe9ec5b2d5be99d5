"""Model files, tokenizers, and each family as a list of ops."""
