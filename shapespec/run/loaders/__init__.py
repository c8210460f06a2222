"""Knowing the batches that a loader can produce, without running its epoch."""
