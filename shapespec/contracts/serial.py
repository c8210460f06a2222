"""Spec trees as JSON, and back."""

from __future__ import annotations

import builtins
import dataclasses
import json
from collections.abc import Mapping
from typing import Any

from shapespec.contracts.spec import Spec
from shapespec.contracts.spec_trees import AnyClass
from shapespec.contracts.transforms import spec_tree
from shapespec.core.dims import Dim, declared_dim, exact_divisions, parse_declared, variables
from shapespec.core.errors import ShapeSpecError, SpecTypeError, SpecValueError
from shapespec.core.struct import ShapeDtypeStruct
from shapespec.core.trees import Attribute, split_node

VERSION = 1
_PLAIN_CLASSES = (str, bytes, bool, int, float, list, dict, tuple, object)
_KEYS = (str, int, float, bool, type(None))


def spec_to_json(spec: object, *, indent: int | None = None) -> str:
    """A spec tree or an annotated type as JSON text."""
    if not isinstance(indent, int | str | None):
        raise SpecTypeError(f"indent is a number of spaces, got a {type(indent).__name__}")
    return json.dumps({"version": VERSION, "spec": _encoded(spec_tree(spec))}, indent=indent)


def spec_from_json(text: str | bytes) -> Any:
    """The tree that `spec_to_json` wrote. No class is imported: a dataclass or named tuple comes
    back as a new dataclass, which fits any object with its fields."""
    if not isinstance(text, (str, bytes)):
        raise SpecTypeError(f"expected JSON text, got {type(text).__name__}")
    try:
        data = json.loads(text.removeprefix("\ufeff") if isinstance(text, str) else text)
        if data["version"] != VERSION:
            raise SpecValueError(f"the JSON has version {data['version']!r}; we read {VERSION}")
        return _decoded(data["spec"])
    except ShapeSpecError:
        raise
    except RecursionError:
        raise SpecValueError("the JSON is nested too deep") from None
    except (ValueError, TypeError, LookupError, AttributeError) as error:
        problem = f"{error} is missing" if isinstance(error, KeyError) else error
        raise SpecValueError(f"this is not the JSON of a spec tree: {problem}") from None


def _encoded(tree: object) -> object:
    if isinstance(tree, Spec):
        return str(tree)
    if isinstance(tree, ShapeDtypeStruct):
        shape = [size if isinstance(size, int) else _dim_text(size) for size in tree.shape]
        named = {str(dim): dim for size in tree.shape for dim in variables(size)}
        limits = {name: [*dim.bounds, dim.multiple_of] for name, dim in named.items()}
        return {"shape": shape, "dtype": str(tree.dtype), **({"dims": limits} if limits else {})}
    if isinstance(tree, type):
        return {"type": tree.__name__ if tree in _PLAIN_CLASSES else "object"}
    parts = split_node(tree)
    if parts is None:
        if type(tree) not in _KEYS:
            raise SpecTypeError(f"a {type(tree).__name__} in a spec tree has no JSON form")
        return {"value": tree}
    keys, children = parts[0], [_encoded(child) for child in parts[1]]
    if keys and all(isinstance(key, Attribute) for key in keys):
        return {"class": type(tree).__name__, "fields": dict(zip(keys, children, strict=True))}
    if not isinstance(tree, Mapping):
        return {"tuple": children} if isinstance(tree, tuple) else children
    if all(type(key) is str for key in keys):
        return {"dict": dict(zip(keys, children, strict=True))}
    if odd := [key for key in keys if type(key) not in _KEYS]:
        raise SpecTypeError(f"the key {odd[0]!r} has no JSON form")
    return {"items": list(zip(keys, children, strict=True))}


def _dim_text(size: Dim) -> str:
    """A dim prints `T/cp` as `T//cp`. A term that is zero keeps the division exact."""
    return str(size) + "".join(f" + 0*(({a})/({b}))" for a, b in exact_divisions(size))


def _decoded(data: Any) -> object:
    match data:
        case str():
            return Spec(data)
        case list():
            return [_decoded(item) for item in data]
        case {"dict": dict(entries)}:
            return {key: _decoded(item) for key, item in entries.items()}
        case {"items": list(entries)}:
            return {key: _decoded(item) for key, item in entries}
        case {"tuple": list(entries)}:
            return tuple(map(_decoded, entries))
        case {"value": value} if type(value) in _KEYS:
            return value
        case {"type": str(name)} if getattr(builtins, name, None) in _PLAIN_CLASSES:
            return getattr(builtins, name)
        case {"shape": list(shape), "dtype": str(dtype)}:
            named = [
                declared_dim(name, None if low == step else low, high, step)
                for name, (low, high, step) in data.get("dims", {}).items()
            ]
            sizes = [parse_declared(n, named) if isinstance(n, str) else n for n in shape]
            return ShapeDtypeStruct(sizes, dtype)
        case {"class": str(name), "fields": dict(entries)} if name.isidentifier():
            if any(field.startswith("__") for field in entries):
                raise ValueError("a field's name starts with two underscores")
            cls = dataclasses.make_dataclass(name, entries, bases=(AnyClass,))
            return cls(*map(_decoded, entries.values()))
    raise ValueError(f"it holds {json.dumps(data)[:60]}")
