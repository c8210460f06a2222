"""Observing the user's Python: its frames, loops, tests and lines, and whose fault an error is."""
