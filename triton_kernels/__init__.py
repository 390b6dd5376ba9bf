"""Triton kernels: device code only. `_backends/triton` plans and launches them."""
