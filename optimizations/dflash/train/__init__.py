"""Distils a DFlash drafter from its target. The only part of luce that uses PyTorch."""
