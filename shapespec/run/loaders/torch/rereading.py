"""Reading a sample again with the same random numbers, to see whether reading has changed it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from typing import Any

import numpy as np

from shapespec.core.trees import Path, format_path
from shapespec.report.locations import Location, is_user_file
from shapespec.run.loaders.account.keys import host_array, key_of
from shapespec.run.loaders.account.wrappers import unwrapped
from shapespec.run.loaders.scan import spread
from shapespec.run.loaders.state import generators_of, reachable, save_state, seed_globals
from shapespec.run.loaders.summary import batch_leaves
from shapespec.run.loaders.torch.collation import Remark

_MAX_WHOLE, _MAX_ITEMS = 1 << 16, 64
_MAX_DEPTH = 8
_HELP = "copy what the dataset keeps before changing it, as with .copy() or .clone()"

Values = dict[Path, Any]


def change_by_reading(dataset: Any, index: Any) -> Remark | None:
    """A generator that we can't find also makes reads differ, so the change has to be seen too."""
    try:
        before, after = _values(_read(dataset, index)[0]), _values(_read(dataset, index)[0])
        changed = [path for path in before if key_of(before[path]) != key_of(after.get(path))]
        if not changed:
            return None
        layers = list(_layers(dataset, index))
        held = _holdings(dataset, layers[-1][1])
        _, is_random = _read(dataset, index)
        now = _holdings(dataset, layers[-1][1])
    except Exception:  # the loader's own read will say what is wrong
        return None
    # With randomness, a list of earlier samples may be there to mix them in.
    moved = [place for place, key in held.items() if key != now.get(place, key)]
    names = [name for name, _, is_array in moved if is_array or not is_random]
    if not names:
        return None
    difference = _difference(before[changed[0]], after.get(changed[0]))
    text = (
        f"reading it changes {names[0]}, and with that what later reads return: the second time, "
        f"{format_path(changed[0], 'sample')} {difference}"
    )
    return Remark("changing-sample", text, _HELP, (0,), location=_reader_of(layers))


def probe_of(dataset: Any, between: int = 0) -> int | None:
    """A key that two datasets share if their first and last samples are, and some between them."""
    try:
        indices = 0, *spread(1, len(dataset), between)
        reads = [_values(_read(dataset, index)[0]) for index in indices]
    except Exception:
        return None
    keys = [list(map(key_of, values.values())) for values in reads]
    return None if all(key == keys[0] for key in keys) else key_of(keys)


def _read(dataset: Any, index: Any) -> tuple[object, bool]:
    """A sample, and whether random numbers went into it. They are put back."""
    with ExitStack() as undo:
        save_state(dataset, undo)
        seed_globals(undo)
        states = [(state_of, state_of()) for _, state_of in generators_of(dataset)]
        sample = dataset[index]
        return sample, any(state_of() != state for state_of, state in states)


def _values(sample: object) -> Values:
    values: Values = {}
    for path, leaf in batch_leaves(sample):
        if (array := host_array(leaf)) is not None:
            values[path] = array.copy()
        elif isinstance(leaf, list | tuple):
            values[path] = _numbers_in(leaf)
        elif isinstance(leaf, int | float | str | np.number):
            values[path] = leaf
    return values


def _numbers_in(items: Sequence[object]) -> list[object]:
    parts = (_numbers_in(x) if isinstance(x, list | tuple) else [x] for x in items)
    return [x for part in parts for x in part if isinstance(x, int | float | str)]


def _layers(dataset: Any, index: Any) -> Iterator[tuple[Any, Any]]:
    """A dataset and those beneath it, each with the sample's index in it."""
    for _ in range(_MAX_DEPTH):
        yield dataset, index
        if not isinstance(index, int) or (inner := unwrapped(dataset)) is None:
            return
        dataset, index = inner[0], index if inner[1] is None else int(inner[1][index])


def _holdings(dataset: Any, row: Any) -> dict[tuple[str, int, bool], int]:
    """A key for each array and list within reach. Of a long one, it is that of the sample's row."""
    keys: dict[tuple[str, int, bool], int] = {}
    for name, value in reachable(dataset):
        array = host_array(value)
        if array is not None and array.size > _MAX_WHOLE:
            value = array[row : row + 1] if isinstance(row, int) else None
        elif isinstance(value, list) and len(value) > _MAX_ITEMS:
            value = value[row : row + 1] if isinstance(row, int) else None
        elif isinstance(value, dict) and len(value) > _MAX_ITEMS:
            value = value.get(row)
        elif array is None and not isinstance(value, list | dict):
            continue
        parts = _values(value)
        is_array = any(isinstance(part, np.ndarray) for part in parts.values())
        keys[name, len(keys), is_array] = key_of(list(map(key_of, parts.values())))
    return keys


def _difference(before: Any, after: Any) -> str:
    if isinstance(before, str) or after is None:
        return "differs"
    if np.shape(before) != np.shape(after):
        return f"has the shape {list(np.shape(after))} and not {list(np.shape(before))}"
    if np.asarray(before).dtype.kind not in "biuf":
        return "differs"
    return f"differs by up to {np.abs(np.subtract(before, after, dtype=float)).max():.3g}"


def _reader_of(layers: list[tuple[Any, Any]]) -> Location | None:
    codes = (getattr(type(each).__getitem__, "__code__", None) for each, _ in layers)
    own = (code for code in codes if code and is_user_file(code.co_filename))
    return next((Location(code.co_filename, code.co_firstlineno) for code in own), None)
