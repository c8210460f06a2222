"""Reading a memory size as people write it."""

import re

from shapespec.core.errors import SpecValueError

_SIZE = re.compile(r"\s*(\d{1,20}(?:\.\d{1,20})?)\s*(?:([kmgt])(i?))?b?\s*", re.IGNORECASE)


def parse_size(size: int | str) -> int:
    """Bytes. 80GiB and 80G count in powers of 1024, 80GB in powers of 1000."""
    found = _SIZE.fullmatch(str(size))
    if found is None or not float(found[1]):
        raise SpecValueError(f"a memory size is written like 80GiB or 500MB, got {size!r}")
    number, prefix, binary = found.groups()
    base = 1000 if not binary and found[0].strip().lower().endswith("b") else 1024
    return int(float(number) * base ** ("kmgt".index(prefix.lower()) + 1 if prefix else 0))
