"""Experts that lie on the device, in host memory or only in the file."""
