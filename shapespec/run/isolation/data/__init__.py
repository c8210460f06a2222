"""`--data`: a local sample, or a file made from a spec, at the path that the job reads."""
