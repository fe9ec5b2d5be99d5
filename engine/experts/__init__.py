"""Expert offload: each expert is on the device, in host memory, on a second device or on disk."""
