"""What a job keeps from step to step: the variable, the line that adds to it, and for how long."""
