"""Measurement of speed and quality."""
