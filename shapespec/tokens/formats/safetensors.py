"""The specs in safetensors files: a uint64 length, a JSON header of that length, the data."""

from __future__ import annotations

import math
from typing import Any

from shapespec.core.struct import MAX_RANK, ShapeDtypeStruct
from shapespec.tokens.formats.files import (
    bad_file,
    brief,
    expect_size,
    is_count,
    read_json_object,
    reading,
)

_DTYPES = {  # our name, and the bits that a value takes in the file
    "BOOL": ("bool", 8),
    "BF16": ("bfloat16", 16),
    "C64": ("complex64", 64),
    "F4": ("float4_e2m1fn", 4),
    "F6_E2M3": ("float6_e2m3fn", 6),
    "F6_E3M2": ("float6_e3m2fn", 6),
    "F8_E4M3": ("float8_e4m3fn", 8),
    "F8_E4M3FNUZ": ("float8_e4m3fnuz", 8),
    "F8_E5M2": ("float8_e5m2", 8),
    "F8_E5M2FNUZ": ("float8_e5m2fnuz", 8),
    "F8_E8M0": ("float8_e8m0fnu", 8),
    **{f"F{bits}": (f"float{bits}", bits) for bits in (16, 32, 64)},
    **{f"I{bits}": (f"int{bits}", bits) for bits in (8, 16, 32, 64)},
    **{f"U{bits}": (f"uint{bits}", bits) for bits in (8, 16, 32, 64)},
}


def read_specs(path: str) -> dict[str, ShapeDtypeStruct]:
    with reading(path) as (file, size):
        length = int.from_bytes(file.read(8), "little")
        if 8 + length > size:
            raise bad_file(
                path,
                f"is cut short or is no safetensors file: it has {size:,} bytes, "
                f"but its header alone would take {8 + length:,}",
            )
        header = read_json_object(path, file, length, "header")
    header.pop("__metadata__", None)
    specs = {name: _tensor_spec(path, name, entry) for name, entry in header.items()}
    filled = 0
    for (begin, end), name in sorted((e["data_offsets"], name) for name, e in header.items()):
        if begin != filled:
            raise bad_file(path, f"its header begins {brief(name)} at {begin:,}, not {filled:,}")
        filled = end
    expect_size(path, size, 8 + length + filled, "its header says")
    return specs


def _tensor_spec(path: str, name: str, entry: Any) -> ShapeDtypeStruct:
    if not _is_well_formed(entry):
        raise bad_file(path, f"its header lacks a valid dtype, shape or offsets for {brief(name)}")
    code, shape, (begin, end) = entry["dtype"], entry["shape"], entry["data_offsets"]
    if code not in _DTYPES:
        raise bad_file(path, f"its header gives {brief(name)} the unknown dtype {brief(code)}")
    dtype, bits = _DTYPES[code]
    spec = ShapeDtypeStruct(shape, dtype)
    if math.prod(shape) * bits != 8 * (end - begin):
        raise bad_file(path, f"its header gives {brief(name)}, a {spec}, {end - begin:,} bytes")
    return spec


def _is_well_formed(entry: object) -> bool:
    match entry:
        case {"dtype": str(), "shape": list(shape), "data_offsets": [begin, end]}:
            return len(shape) <= MAX_RANK and all(map(is_count, [*shape, begin, end]))
    return False
