"""Triton kernels. `launch` is the entry point."""
