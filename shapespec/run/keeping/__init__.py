"""What a job keeps from step to step: the variable, its weight, and what may bound it.

`timeline.py` has what it holds within one step.
"""
