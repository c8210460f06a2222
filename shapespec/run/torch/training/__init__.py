"""Backward passes, updates, checkpoints and exporters."""
