"""What a kept value would take in a real run: GPU memory, host memory and file descriptors."""

from __future__ import annotations

import math
import sys
from collections import Counter, deque
from contextlib import suppress
from itertools import islice
from typing import Any

import numpy as np

from shapespec.core.objects import has_array_class, members_of
from shapespec.core.walking import autograd_nodes

GPU, HOST, FILES = "GPU memory", "host memory", "the number of open files"
GRAPHS, COPIES = "graphs", "copies"  # these take more, and say why

_MAX_DEPTH, _MAX_ITEMS, _POINTER = 5, 20_000, 8
_PLAIN = float, int, str, bytes, np.generic


def size_of(value: Any) -> int:
    """A container's items, or else an array's bytes and the nodes of the graph behind it."""
    with suppress(Exception):  # a sparse, lazy or donated array, or the job's own `__len__`
        if issubclass(type(value), (list, deque, dict, tuple)):
            return len(value)
        if has_array_class(value):
            return int(value.nbytes) + _nodes_behind(value)
    return 0


def _nodes_behind(array: Any) -> int:
    """A trace asks at each line, so a graph is counted once."""
    if (node := getattr(array, "grad_fn", None)) is None:
        return 0
    if __name__ not in node.metadata:
        node.metadata[__name__] = sum(1 for _ in autograd_nodes([array]))
    return int(node.metadata[__name__])


def of_newest(value: Any, gain: int) -> Counter[str]:
    """The weight of what has made the size of a value rise by `gain`."""
    with suppress(Exception):
        if has_array_class(value):  # it exists twice while the next piece is joined to it
            newest = {kind: 2 * min(gain, n) for kind, n in _weight(value, set()).items()}
            return Counter(newest | {COPIES: not newest[GRAPHS]})
        items = reversed(value.values() if isinstance(value, dict) else value)
        latest, seen = list(islice(items, gain)), set[int]()
        _weight(list(islice(items, gain)), seen)  # what they share costs nothing more
        return _weight(latest, seen)
    return Counter()


def _weight(value: Any, seen: set[int], depth: int = 0) -> Counter[str]:
    if isinstance(value, _PLAIN):
        return Counter({HOST: sys.getsizeof(value)})
    if has_array_class(value) and hasattr(type(value), "nbytes"):  # or its parts are arrays
        return _weight_of_array(value, seen)
    if depth == _MAX_DEPTH or id(value) in seen:
        return Counter()
    seen.add(id(value))
    if isinstance(value, list) and value and {*map(type, value[:64])} <= {float, int}:
        is_shared = type(value[0]) is int and max(value[:64]) <= 256  # Python has each just once
        return Counter({HOST: len(value) * (_POINTER + sys.getsizeof(0.0) * (not is_shared))})
    parts = members_of(value, _MAX_ITEMS).values()
    return sum((_weight(part, seen, depth + 1) for part in parts), Counter[str]())


def _weight_of_array(array: Any, seen: set[int]) -> Counter[str]:
    """A view keeps all of its base, and a tensor from a loader's worker keeps a file open."""
    array = array.to_local() if hasattr(array, "to_local") else array
    nbytes, files = int(array.nbytes), 0
    while isinstance(array, np.ndarray) and has_array_class(array.base):
        array = array.base
    key, place = id(array), HOST if str(getattr(array, "device", "cpu")) == "cpu" else GPU
    if hasattr(array, "untyped_storage"):
        key, nbytes = (storage := array.untyped_storage()).data_ptr(), storage.nbytes()
        strategy = sys.modules["torch"].multiprocessing.get_sharing_strategy()
        files = place == HOST and strategy == "file_descriptor" and array.is_shared()
    elif hasattr(array, "sharding"):
        nbytes = math.prod(array.sharding.shard_shape(array.shape)) * array.dtype.itemsize
    elif type(array) is not np.ndarray:  # such as a mapped file
        nbytes = 0
    is_new = key not in seen
    seen.add(key)
    has_graph = getattr(array, "grad_fn", None) is not None
    return Counter({place: nbytes * is_new, FILES: files * is_new, GRAPHS: int(has_graph)})
