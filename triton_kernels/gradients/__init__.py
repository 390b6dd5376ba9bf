"""The backward kernels. Every gradient row has one owner and a fixed order, so no atomics.

A query kernel runs first, and leaves `Notes` for the document kernel.
"""
