"""Runs a build. Knows no model family, vendor or HTTP."""
