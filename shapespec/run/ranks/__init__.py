"""Running a job as each of its ranks, and comparing what they did."""
