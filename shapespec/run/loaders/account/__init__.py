"""Following samples from a dataset through subsets, samplers, workers and ranks."""
