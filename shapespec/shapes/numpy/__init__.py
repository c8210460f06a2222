"""`eval_shape` for NumPy code, on an abstract array of our own."""

from shapespec.shapes.numpy.running import evaluate as eval_shape

__all__ = ["eval_shape"]
