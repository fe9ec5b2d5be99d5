"""The prefix cache: what earlier requests computed, kept for those that start with the same tokens."""
