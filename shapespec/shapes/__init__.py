"""`eval_shape` on each framework, and the shape rules that users register."""
