"""`check`: does a value fit a spec?"""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any

from shapespec.contracts.compiling import is_compiling
from shapespec.contracts.containers import Stream
from shapespec.contracts.matching import Matcher
from shapespec.contracts.nodes import JOINT, LATER, Node, finish
from shapespec.contracts.signature import as_size
from shapespec.contracts.spec_trees import KNOWN_NODES, contract_of
from shapespec.core.dims import Dim
from shapespec.core.dims.expressions import Sizes
from shapespec.core.errors import SpecTypeError


def check(
    value: object, spec: object, /, dims: Mapping[Any, Any] | None = None, **sizes: object
) -> dict[str, Any]:
    """Check a value against a spec, a tree of specs or an annotated type.

    Returns the dims that it bound, and raises a `ContractError` that lists every mismatch.
    `dims` and keyword arguments give sizes that are known beforehand.

    >>> import numpy as np
    >>> check({"ids": np.zeros((8, 129), "int32")}, {"ids": "int[B, T+1]"})
    {'B': 8, 'T': 128}
    """
    if type(spec) is dict or is_compiling():
        node = contract_of(spec)
    else:
        try:
            node = KNOWN_NODES[spec]
        except (KeyError, TypeError):
            node = contract_of(spec)
    given = sizes if dims is None and not sizes else known_sizes(dims, sizes)
    bound = dict(given)
    try:
        quick = not given or not any(isinstance(size, Dim) for size in given.values())
        if quick and node.fits(value, bound) and (LATER not in bound or finish(bound)):
            return _without_stars(bound) if "*" in "".join(bound) else bound
    except Exception:  # the thorough check says what is wrong
        pass
    return _check_thoroughly(value, node, given)


def known_sizes(dims: Mapping[Any, Any] | None, more: Mapping[str, Any]) -> Sizes:
    if dims is not None and not isinstance(dims, Mapping):
        raise SpecTypeError(f"dims maps names to sizes, got {type(dims).__name__}")
    sizes = {}
    for key, given in {**(dims or {}), **more}.items():
        size = as_size(given)
        if size is None:
            raise SpecTypeError(f"the size of {key} must be an int, got {given!r}")
        sizes[f"*{str(key).lstrip('*')}" if isinstance(size, tuple) else str(key)] = size
    return sizes


def _check_thoroughly(value: object, node: Node, given: Sizes) -> Sizes:
    matcher = Matcher()
    for name, size in given.items():
        matcher.bind(name, size, "the caller")
    if isinstance(node, Stream) and isinstance(value, node.cls) and not node.holds_its_items(value):
        raise SpecTypeError(
            f"checking a {type(value).__name__} would use up its items; check each item, "
            "or put @checked on the function that yields or takes them"
        )
    matcher.run(functools.partial(node.walk, value, "value"), "the value does not fit its spec")
    return _without_stars(matcher.sizes)


def _without_stars(sizes: Sizes) -> Sizes:
    return {
        name if name.lstrip("*") in sizes else name.lstrip("*"): size
        for name, size in sizes.items()
        if not name.startswith(f"{JOINT}*")
    }
