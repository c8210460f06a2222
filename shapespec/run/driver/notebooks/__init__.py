"""Running a Jupyter notebook as a script, with its magics."""
