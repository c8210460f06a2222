"""Running code on specs: `eval_shape`, `dry_run`, loaders and ranks."""
