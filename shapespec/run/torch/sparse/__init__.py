"""Abstract sparse tensors."""
