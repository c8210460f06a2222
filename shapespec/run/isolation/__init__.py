"""Keeping a job apart from the process and the files around it."""
