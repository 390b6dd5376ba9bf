"""Reads arguments as users have them, and checks them once."""
