"""The GPU back ends: one set of templates for CUDA and HIP."""
