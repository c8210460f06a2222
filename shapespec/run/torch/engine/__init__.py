"""Abstract tensors, and the way of each call from Python through its plan to its result."""
