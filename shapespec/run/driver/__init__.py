"""Running a job from its command to its report: attempts, reruns, scripts and launch lines."""
