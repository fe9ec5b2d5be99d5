"""Keeps the experts that are used most on the device, for a model whose experts do not all fit."""
