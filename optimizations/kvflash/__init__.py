"""KVFlash: attention sees a bounded pool of pages, and the rest wait in host memory. It is lossy."""
