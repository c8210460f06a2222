"""The shape rules, one module a family. Importing this fills the table."""

from shapespec.shapes.numpy.families import (
    conversion,
    creation,
    elementwise,
    indexing,
    joining,
    linalg,
    products,
    random,
    reductions,
    reshaping,
    searching,
    taking,
    ufuncs,
)

__all__ = [
    "conversion",
    "creation",
    "elementwise",
    "indexing",
    "joining",
    "linalg",
    "products",
    "random",
    "reductions",
    "reshaping",
    "searching",
    "taking",
    "ufuncs",
]
