"""The value type and what it is made of. Imports NumPy and nothing else of ours."""
