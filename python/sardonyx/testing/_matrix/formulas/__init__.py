"""Operators written from the spec in NumPy, for clarity and not for speed."""
