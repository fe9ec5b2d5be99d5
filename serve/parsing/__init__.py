"""Reads reasoning and tool calls out of a reply as it is written."""
