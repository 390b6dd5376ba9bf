"""Adapters for other libraries' public hooks. None of them imports its host until it must."""
