"""Proposals from the text itself, for any model."""
