"""Real arrays and generators take abstract arguments wherever the evaluated code finds them."""

import argparse
import asyncio.base_events
import contextlib
import dataclasses
import functools
import inspect
import operator
import runpy
import threading
import traceback
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from shapespec import ShapeDtypeStruct as S
from shapespec import checked, eval_shape
from shapespec.core.code import codes_in, original_code
from shapespec.shapes.numpy.rewriting import Rewriter

IDS = S(("B", "T"), "int64")
TABLE = np.ones((5, 4), "float32")
TABLES = {"words": [TABLE]}


def look_up(ids):
    return TABLE[ids]


def closure(table):
    return lambda ids: table[ids]


def generator(ids):
    yield TABLE[ids]


@contextlib.contextmanager
def managed(ids):
    yield TABLE[ids]


@functools.lru_cache
def cached(size):
    return TABLE[: size.min(5)]


@dataclasses.dataclass
class Embedding:
    ids: object = None

    def __post_init__(self):
        self.table = TABLE
        self.found = None if self.ids is None else self.table[self.ids]

    def method(self, ids):
        return self.table[ids]

    def __call__(self, ids):
        return self.table[ids]

    def __getitem__(self, ids):
        return self.table[ids]

    def __matmul__(self, ids):
        return self.table[ids]

    @property
    def rows(self):
        return self.table[self.ids]

    @staticmethod
    def static(ids):
        return TABLE[ids]


class Child(Embedding):
    def method(self, ids):
        return super().method(ids)


class Layer(torch.nn.Module):
    def forward(self, ids):
        return TABLE[ids]


class Tagged(np.ndarray):
    pass


HELD = SimpleNamespace(
    object=Embedding(),
    steps=[("first", closure(TABLE))],
    take=TABLE.take,
    partial=functools.partial(look_up),
    layers=torch.nn.Sequential(Layer()),
    checked=checked(look_up),
)
WAYS = {
    "global": look_up,
    "closure": closure(TABLE),
    "default": lambda ids, table=TABLE: table[ids],
    "no source": eval("lambda ids: TABLE[ids]"),
    "dict": lambda ids: TABLES["words"][0][ids],
    "helper": lambda ids: look_up(ids),
    "new closure": lambda ids: closure(TABLE)(ids),
    "attribute": lambda ids: HELD.object.table[ids, :],
    "method": lambda ids: HELD.object.method(ids),
    "bound method": Embedding().method,
    "callable": Embedding(),
    "getitem": lambda ids: HELD.object[ids],
    "operator": lambda ids: HELD.object @ ids,
    "constructor": lambda ids: Embedding(ids).found,
    "property": lambda ids: Embedding(ids).rows,
    "static": lambda ids: Embedding.static(ids),
    "super": lambda ids: Child().method(ids),
    "getattr": lambda ids: getattr(HELD.object, "method")(ids),  # noqa: B009
    "comprehension": lambda ids: [step(ids) for _, step in HELD.steps].pop(),
    "generator expression": lambda ids: next(TABLE[i] for i in [ids]),
    "generator": lambda ids: next(generator(ids)),
    "context manager": lambda ids: managed(ids).__enter__(),
    "map": lambda ids: next(map(look_up, [ids])),
    "reduce": lambda ids: functools.reduce(lambda x, f: f(x), [look_up], ids),
    "partial": lambda ids: HELD.partial(ids),
    "decorated": lambda ids: HELD.checked(ids),
    "sequential": lambda ids: HELD.layers(ids),
    "compiled code": lambda ids: np.frombuffer(bytes(80), "float32").reshape(5, 4)[ids],
    "from torch": lambda ids: torch.tensor([[0.0] * 4] * 5).numpy()[ids],
    "subclass": lambda ids: TABLE.view(Tagged)[ids],
    "take": lambda ids: TABLE.take(ids, axis=0),
    "take, bound before": lambda ids: HELD.take(ids, axis=0),
    "take, unbound": lambda ids: np.ndarray.take(TABLE, ids, 0),
    "dunder": lambda ids: TABLE.__getitem__(ids),
    "operator.getitem": lambda ids: operator.getitem(TABLE, ids),
    "itemgetter": lambda ids: operator.itemgetter(ids)(TABLE),
    "generator's method": lambda ids: np.random.default_rng().random((*ids.shape, 4), "float32"),
}


@pytest.mark.parametrize("way", WAYS)
def test_a_real_table_takes_abstract_ids(way):
    real = WAYS[way](np.zeros((2, 3), "int64"))
    assert eval_shape(WAYS[way], IDS).subs(B=2, T=3) == S(real.shape, real.dtype)


@pytest.mark.parametrize("mode", [None, "r"])
def test_a_table_from_a_file(tmp_path, mode):
    np.save(tmp_path / "table.npy", TABLE)
    before = np.load(tmp_path / "table.npy", mode)
    found = eval_shape(lambda ids: [before[ids], np.load(tmp_path / "table.npy", mode)[ids]], IDS)
    assert found == [S(("B", "T", 4), "float32")] * 2


def test_a_cached_helper_slices_by_a_dim():
    assert eval_shape(lambda ids: cached(ids.shape[1]), IDS) == S(("min(T, 5)", 4), "float32")


def test_hot_code_is_followed_too():
    def fn(ids):
        return [np.lib.stride_tricks.as_strided(TABLE[ids] + np.zeros(4)) for _ in range(200)][-1]

    assert eval_shape(fn, IDS) == S(("B", "T", 4), "float64")


def test_numpys_types_and_other_threads_are_left_alone():
    def members():
        kinds = np.ndarray, np.random.Generator, np.random.RandomState
        return [dict(vars(kind)) for kind in kinds]

    def work(calls):
        rows = np.arange(2)
        calls += [type(TABLE), type(TABLE[rows]), type(TABLE[1:].take([0]))]

    def fn(ids):
        thread = threading.Thread(target=work, args=(calls,))
        thread.start()
        thread.join()
        return members() == before, TABLE[ids].shape[-1]

    calls, before = [], members()
    assert eval_shape(fn, IDS) == (True, 4) and calls == [np.ndarray] * 3


def test_functions_get_their_code_back_and_errors_keep_their_line():
    def fn(ids):
        made.append(lambda: ids)
        return look_up(ids)[:, :, :, :]

    made, before = [], (fn.__code__, look_up.__code__)
    with pytest.raises(IndexError) as caught:
        eval_shape(fn, IDS)
    assert fn.__code__ is before[0] and look_up.__code__ is before[1]
    assert any(made[0].__code__ is constant for constant in fn.__code__.co_consts)
    assert "return look_up(ids)[:, :, :, :]" in [f.line for f in traceback.extract_tb(caught.tb)]
    (frame,) = (frame for frame, _ in traceback.walk_tb(caught.tb) if frame.f_code is before[0])
    assert frame.f_locals["ids"].shape == IDS.shape and len(made) == 1


def every_construct(items, /, *rest, scale=2, **options):
    async def doubled():
        async def source():
            for item in items:
                yield item

        return [2 * item async for item in source()]

    def delegating():
        return (yield from items)

    class Local(dict):
        size = len(items)

        def get(self, key):
            return super().get(key, scale)

    log = [Local().get(1), Local.size, rest, options, [*delegating()], items[1:], f"{scale:>3}"]
    log.append(items.__eq__(3) is NotImplemented)
    try:
        doubled().send(None)
    except StopIteration as stop:
        log.append(stop.value)
    for item in items:
        try:
            with contextlib.suppress(KeyError):
                log.append({1: 1, 0: 0}[item] // item)
        except* ZeroDivisionError:
            log.append("zero")
        finally:
            log[:1] += [item]
    match items:
        case [first, *others] if first == 0:
            a, (b, c) = first, others
            log.append(dict.fromkeys(items, a + b * c))
    return log


def test_rewritten_code_computes_the_same():
    expected = every_construct([0, 1, 2], 5, name=6)
    for _ in range(30):  # until the interpreter has specialised it
        assert eval_shape(lambda: repr(every_construct([0, 1, 2], 5, name=6))) == repr(expected)


SOURCELESS = """
import numpy as np

TABLE, RNG = np.ones((5, 4)), np.random.default_rng(0)
TABLES = {"words": (TABLE,)}

class Model:
    def __init__(self):
        self.table = TABLE

    def __call__(self, ids):
        return self.table[ids]

MODEL = Model()
ways = [
    MODEL,
    lambda ids: MODEL(ids),
    lambda ids: Model()(ids),
    lambda ids: MODEL.table.take(ids, 0),
    lambda ids: TABLES["words"][0][ids],
    lambda ids, table=TABLE: table[ids],
    (lambda table: lambda ids: table[ids])(TABLE),
    lambda ids: RNG.random((*ids.shape, 4)),
    lambda ids: np.random.default_rng(1).random((*ids.shape, 4)),
]
"""


@pytest.mark.parametrize("index", range(9))
def test_code_without_source_takes_abstract_ids_too(index):
    names = {"__name__": "typed_in"}
    exec(SOURCELESS, names)
    assert eval_shape(names["ways"][index], IDS) == S(("B", "T", 4), "float64")
    assert names["TABLE"] is names["MODEL"].table is names["TABLES"]["words"][0]
    assert (type(names["TABLE"]), type(names["RNG"])) == (np.ndarray, np.random.Generator)
    assert names["RNG"].random() == np.random.default_rng(0).random()


def test_a_file_that_has_changed_since_its_import_is_not_believed(tmp_path):
    file = tmp_path / "changed.py"
    file.write_text("def fn(ids):\n    return TABLE[ids][..., :1]\n")
    fn = runpy.run_path(str(file), {"TABLE": TABLE})["fn"]
    file.write_text("def fn(ids):\n    return TABLE[ids][..., :2]\n")
    assert eval_shape(fn, IDS) == S(("B", "T", 1), "float32")


@pytest.mark.parametrize("module", [argparse, asyncio.base_events])
def test_every_function_of_a_real_module_can_be_rewritten(module):
    rewriter = Rewriter(module, ())
    for code in list(codes_in(compile(inspect.getsource(module), module.__file__, "exec")))[1:]:
        rewritten = rewriter.rewritten(code, vars(module))
        assert original_code(rewritten) is code and rewritten.co_freevars == code.co_freevars
