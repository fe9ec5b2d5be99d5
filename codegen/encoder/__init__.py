"""Generates the build of a vision encoder. It has the runtime and the C interface of any other build."""
