"""Backward passes, updates, checkpoints and compilers."""
