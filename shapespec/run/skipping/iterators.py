"""How many turns a loop's iterator has left, and taking it past some of them."""

from __future__ import annotations

import ast
import gc
import itertools
import math
import operator
import time
from collections import deque
from collections.abc import Iterator, Sized
from types import GeneratorType
from typing import Any

from shapespec.integrations import catalog
from shapespec.report.locations import is_user_file
from shapespec.run.job import loops
from shapespec.run.job.counted import FirstItems, Numbered
from shapespec.run.loaders.iterators import PassIterator

_SEEKABLE = type(iter(range(1))), type(iter([0])), type(iter((0,)))
_OF_ITEMS = {type(iter(each)) for each in ([0], (0,), {0: 0}, {0: 0}.values(), {0: 0}.items())}
_MAX_COUNT = 50_000_000
_SECONDS = 2.0
_FEW = 24


def turns_left(iterator: Any) -> float | None:
    """None if only reading it would tell. A loader's pass is asked by itself, so it is endless."""
    kind = type(iterator)
    if kind in _SEEKABLE:
        return operator.length_hint(iterator)
    if kind is itertools.repeat:
        return None if "," in repr(iterator) else math.inf
    if kind in (itertools.count, itertools.cycle, PassIterator) or _never_ends(iterator):
        return math.inf
    parts = [turns_left(part) for part in parts_of(iterator)]
    return None if not parts or None in parts else min(part or 0 for part in parts)


def most_turns(iterator: Any) -> float:
    """An upper bound, also where `turns_left` has no answer."""
    left = turns_left(iterator)
    return min(map(most_turns, parts_of(iterator)), default=math.inf) if left is None else left


def can_seek(iterator: Any, *, is_ours: bool = True) -> bool:
    """Whether `seek` works. Only an `enumerate` that the loop alone holds can be replaced."""
    kind = type(iterator)
    if turns_left(iterator) is None or (kind is enumerate and not is_ours):
        return False
    is_ours &= kind in (enumerate, zip)
    return all(can_seek(part, is_ours=is_ours) for part in parts_of(iterator))


def seek(iterator: Any, turns: int) -> Any:
    """The iterator to go on with. The batches of a loader or of an endless stream are not made."""
    kind, parts = type(iterator), [seek(part, turns) for part in parts_of(iterator)]
    if kind in _SEEKABLE:
        state = iterator.__reduce__()[2:]
        iterator.__setstate__(((state[0] if state else 0) or 0) + turns)
    elif kind is itertools.count:
        deque(itertools.islice(iterator, min(turns, _MAX_COUNT)), maxlen=0)
    elif kind is enumerate:
        return enumerate(parts[0], iterator.__reduce__()[1][1] + turns)
    elif kind is zip and any(map(operator.is_not, parts, parts_of(iterator))):
        return zip(*parts, strict=False)
    return iterator


def position_of(iterator: Any) -> int | None:
    """Of one that `seek` moves in place: a number that rises by one with each item."""
    if type(iterator) is itertools.count:
        return int(text) if (text := repr(iterator)[6:-1]).isdigit() else None
    return -operator.length_hint(iterator) if type(iterator) in _SEEKABLE else None


def rest_of_range(iterator: Any) -> range:
    _, (whole,), position = iterator.__reduce__()
    rest: range = whole[position or 0 :]
    return rest


def farthest_seek(iterator: Any) -> float:
    own = _MAX_COUNT if type(iterator) is itertools.count else math.inf
    return min([own, *map(farthest_seek, parts_of(iterator))])


def read_past(iterator: Iterator[Any], cycles: int, turns: int) -> tuple[Iterator[Any], int, bool]:
    """Drop the items of some cycles, but never of the last.

    Returns the iterator to go on with, the turns that were dropped, and whether time ran out.
    """
    deadline, done, wanted = time.process_time() + _SECONDS, 0, cycles * turns
    latest: deque[Any] = deque(maxlen=2 * turns)
    # Not through `iter`, which starts some iterators again.
    for done, item in enumerate(map(next, itertools.repeat(iterator, wanted)), 1):
        latest.append(item)
        if done < wanted and not done % turns and time.process_time() > deadline:
            return iterator, done, True
    if done == wanted:
        return iterator, done, False
    kept = min(turns + done % turns, done)
    return iter(list(latest)[len(latest) - kept :]), done - kept, False


def sources(iterator: Any) -> list[Any]:
    """The innermost iterators, whose own variables may be counters."""
    return [each for part in parts_of(iterator) for each in sources(part)] or [iterator]


def reads_few_items(iterator: Any) -> bool:
    """Whether it goes through a short list or dict, as of a job's stages, which all differ."""
    lists = (each for each in sources(iterator) if type(each) in _OF_ITEMS)
    return any(_size(each) <= _FEW for each in lists)


def reads_loader(iterator: Any) -> bool:
    return any(type(each) is PassIterator for each in sources(iterator))


def parts_of(iterator: Any) -> list[Any]:
    """The iterators from each of which it takes one item a turn."""
    kind = type(iterator)
    if kind is enumerate:
        return [iterator.__reduce__()[1][0]]
    if kind is zip:
        return list(iterator.__reduce__()[1])
    if kind is Numbered:
        return [iterator.items]
    if kind is FirstItems:
        return [iterator.turns, iterator.items]
    if kind is GeneratorType and iterator.gi_frame is not None:
        module = str(iterator.gi_frame.f_globals.get("__name__"))
        if module.startswith(catalog.PASS_ITEMS_ON):
            held = {id(x): x for x in gc.get_referents(iterator) if hasattr(type(x), "__next__")}
            return list(held.values()) if len(held) == 1 else []
    return []


def _size(iterator: Any) -> int:
    """Of the container that it reads."""
    return max((len(x) for x in gc.get_referents(iterator) if isinstance(x, Sized)), default=0)


def _never_ends(iterator: Any) -> bool:
    """Whether it is the user's generator, waiting inside a `while True` with no way out."""
    frame = iterator.gi_frame if type(iterator) is GeneratorType else None
    if frame is None or not is_user_file(frame.f_code.co_filename):
        return False
    around = loops.loops_around(frame.f_code.co_filename, frame.f_lineno)
    if not around or not isinstance(outer := around[-1], ast.While):
        return False
    exits = (isinstance(each, ast.Break | ast.Return) for each in loops.statements_in(outer))
    return bool(getattr(outer.test, "value", None) in (True, 1)) and not any(exits)
