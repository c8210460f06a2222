"""`shapespec check`: annotated functions and configured pipelines, without data or a GPU."""
