"""`eval_shape` for torch code, on the dry run's abstract tensors."""

from shapespec.shapes.torch.sampling import eval_at_sampled_sizes as eval_shape
from shapespec.shapes.torch.sampling import settings

__all__ = ["eval_shape", "settings"]
