"""Hugging Face's datasets."""

from shapespec.run.loaders.readers import is_instance_of


def iterates_by_index(loader: object) -> bool | None:
    return is_instance_of(loader, "datasets", "Dataset") or None
