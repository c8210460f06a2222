"""The dtypes that a spec allows: exact ones, families, or a union of them."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from shapespec.core.dtypes import canonical_dtype, dtype_name
from shapespec.core.errors import SpecTypeError

_SIGNED, _UNSIGNED = ("int",), ("uint",)
_FLOATS, _COMPLEX = ("float", "bfloat"), ("complex",)

# A family's members are known by how their names start.
FAMILIES: dict[str, tuple[str, ...]] = {
    "any": ("",),
    "num": _SIGNED + _UNSIGNED + _FLOATS + _COMPLEX,
    "real": _SIGNED + _UNSIGNED + _FLOATS,
    "int": _SIGNED + _UNSIGNED,
    "sint": _SIGNED,
    "uint": _UNSIGNED,
    "float": _FLOATS,
    "complex": _COMPLEX,
    "key": ("key<",),
    "str": ("<U", ">U", "StringDType"),
}
_SYNONYMS = {"_": "any", "integer": "int", "floating": "float", "number": "num", "shaped": "any"}
_LETTERS = {"f": "float", "i": "int", "u": "uint", "c": "complex"}
_BITS_OR_BYTES = {"i8": "int8 or int64", "u8": "uint8 or uint64"}  # to JAX, and to NumPy
_COMMON = ("bool", "int32", "int64", "uint8", "uint16", "uint32", "float16", "bfloat16", "float32")
_TYPICAL = ("float32", "int64", "int32", "uint32", "complex64", "bool", "key", "<U1")
_PYTHON_SCALARS = (bool, int, float, complex)


@dataclass(frozen=True)
class DTypeSet:
    """`members` are names of dtypes or families, or patterns from another library."""

    members: tuple[str | re.Pattern[str], ...]
    label: str | None = None  # another library's name for a long list

    def __str__(self) -> str:
        return self.label or "|".join(map(str, self.members))

    def allows(self, name: str) -> bool:
        for member in self.members:
            if not isinstance(member, str):
                if member.match(name):
                    return True
            elif name.startswith(FAMILIES[member]) if member in FAMILIES else name == member:
                return True
        return False

    def allows_scalar(self, value: object) -> bool:
        """A Python number has a kind but no width."""
        kind = next((cls.__name__ for cls in _PYTHON_SCALARS if isinstance(value, cls)), "int")
        if kind == "bool":
            return self.allows(kind)
        exact = (member for member in self.members if isinstance(member, str))
        return self.allows(kind + "64") or any(name.startswith(FAMILIES[kind]) for name in exact)

    def typical(self) -> list[str]:
        """Each dtype that is named, and the most usual member of each family."""
        if self.label is not None and len(self.members) > 1:
            usual = [name for name in _TYPICAL if self.allows(name)]
            return usual[:1] or [str(self.members[0])]
        found = []
        for member in self.members:
            if isinstance(member, str) and (member not in FAMILIES or member == "key"):
                found.append(member)
            else:
                found += [name for name in _TYPICAL if DTypeSet((member,)).allows(name)][:1]
        return list(dict.fromkeys(found))


def dtype_set(members: Iterable[str]) -> DTypeSet:
    """A union without the members that one of its families covers."""
    names = list(dict.fromkeys(members))
    kept = [name for name in names if not any(_covers(other, name) for other in names)]
    return DTypeSet(tuple(kept))


def member_name(word: str) -> str:
    """The canonical name of a dtype or family, as a spec spells it."""
    family = _SYNONYMS.get(word.lower(), word.lower())
    if family in FAMILIES:
        return family
    if family in _BITS_OR_BYTES:
        raise SpecTypeError(f"{word!r} is unclear; write {_BITS_OR_BYTES[family]}")
    if short := re.fullmatch(r"([fiu])(16|32|64)|(c)(64|128)", family):  # as JAX prints them
        letter, bits = filter(None, short.groups())
        return _LETTERS[letter] + bits
    # NumPy reads a lone letter as a type code, but in a spec it is a slip.
    if len(word) > 1:
        try:
            return dtype_name(canonical_dtype(word))
        except SpecTypeError:
            pass
    from shapespec.report.settings import did_you_mean

    raise SpecTypeError(f"{word!r} is not a dtype{did_you_mean(family, [*FAMILIES, *_COMMON])}")


def name_of_dtype(dtype: Any) -> str:
    """The name of an array's dtype, whatever its framework and byte order."""
    text = str(dtype)
    if text.startswith("torch."):
        return text.removeprefix("torch.")
    if text[:1] in "<>" and getattr(dtype, "kind", "O") in "iufc":
        return str(dtype.name)
    return text


def integer_limits(name: str) -> tuple[int, int] | None:
    match = re.fullmatch(r"(u?)int(\d+)", name)
    if match is None:
        return None
    bits = int(match[2])
    return (0, 2**bits - 1) if match[1] else (-(2 ** (bits - 1)), 2 ** (bits - 1) - 1)


def as_stored(number: float, name: str) -> float:
    """A float as a narrow dtype rounds it: values clipped to 0.1 in float32 are just above it."""
    if not isinstance(number, float) or not name.startswith(_FLOATS):
        return number
    with np.errstate(over="ignore"):
        stored = float(np.asarray(number).astype(canonical_dtype(name)))
    return stored if math.isfinite(stored) else number


def _covers(family: str, name: str) -> bool:
    if family == name or family not in FAMILIES:
        return False
    return all(start.startswith(FAMILIES[family]) for start in FAMILIES.get(name, (name,)))
