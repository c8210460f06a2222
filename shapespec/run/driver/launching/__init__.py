"""From the command line that starts a job to the ranks that a dry run makes of it."""
