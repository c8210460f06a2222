"""`eval_shape` for JAX code, on JAX's symbolic shapes."""

from shapespec.run.jax.private import trace_settings as settings
from shapespec.shapes.jax.symbolic import evaluate as eval_shape

__all__ = ["eval_shape", "settings"]
