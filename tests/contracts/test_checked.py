import asyncio
import contextlib
import dataclasses
import inspect
import pickle
import subprocess
import sys
import weakref
from collections.abc import AsyncIterator, Generator, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Annotated, NamedTuple, TypedDict, Unpack

import jax
import numpy as np
import pytest

from shapespec import Dim, ShapeDtypeStruct, ShapeSpecError, Spec, checked, eval_shape
from shapespec.contracts import ContractError
from tests.contracts import postponed


def a(text, cls=np.ndarray):
    return Annotated[cls, Spec(text)]


Row, Rows = a("float[T]"), a("float[B, T]")
z = np.zeros


def broken(words):
    return pytest.raises(ContractError, match=words)


@checked
def add_row(x: Rows, /, row: Row = None, *, transpose=False) -> Rows:
    """Adds a row."""
    return x.T if transpose else x


def test_arguments_and_result_share_their_dims():
    for _ in range(2):
        assert add_row(z((2, 3)), row=z(3)).shape == add_row(z((2, 3))).shape == (2, 3)
        with broken(r"row: .* but T=3 \(from x axis 1\)"):
            add_row(z((2, 3)), z(4))
        with broken(r"return: .* but B=2 \(from x axis 0\)"):
            add_row(z((2, 3)), transpose=True)


def test_the_function_keeps_its_face():
    assert (add_row.__name__, add_row.__doc__) == ("add_row", "Adds a row.")
    assert list(inspect.signature(add_row).parameters) == ["x", "row", "transpose"]
    assert pickle.loads(pickle.dumps(add_row)) is add_row is checked(add_row)
    with pytest.raises(TypeError, match="missing 1 required positional argument"):
        add_row()


def test_an_expression_may_come_before_its_names():
    @checked
    def pair(shard: a("float[T//cp]"), whole: Row, cp: int = 2): ...

    for _ in range(2):
        pair(z(4), z(8))
        pair(z(2), z(8), cp=np.int64(4))
        with broken(r"cp=4 \(from the argument cp\)"):
            pair(z(4), z(8), 4)


def test_the_result_settles_what_the_arguments_left_open():
    @checked
    def gather(shard: a("float[T//2]"), length) -> Row:
        return z(length)

    gather(z(4), 9)
    with broken("shard: .* T=10"):
        gather(z(4), 10)


def test_a_tuple_argument_names_a_run_of_axes():
    @checked
    def make(shape: tuple[int, ...], wrong=False) -> a("float[*shape]"):
        return z(shape[::-1] if wrong else shape)

    make((2, 3))
    with broken(r"\*shape=\(2, 3\)"):
        make((2, 3), wrong=True)


def test_arguments_changed_by_the_call_are_no_mismatch():
    class Batch(TypedDict):
        x: Rows

    @checked
    def take(batch: Batch) -> a("float[B, T] in 0..1"):
        return batch.pop("x")

    for _ in range(3):
        assert take({"x": z((2, 3))}).shape == (2, 3)


def test_star_arguments():
    class Options(TypedDict):
        bias: Row

    @checked
    def stack(*rows: Row, **named: Row): ...

    @checked
    def shift(x: Row, **options: Unpack[Options]): ...

    stack(z(2), z(2), extra=z(2))
    shift(z(2), bias=z(2))
    with broken(r'(?s)rows\[1\].*named\["extra"\]'):
        stack(z(2), z(3), extra=z(4))
    with broken("bias"):
        shift(z(2), bias=z(3))


def test_each_kind_of_method():
    @checked
    class Layer:
        width = 3

        def __call__(self, x: a("float[self.width]")): ...

        @staticmethod
        def static(x: Row): ...

        @classmethod
        def build(cls, x: Row): ...

        @property
        def weight(self) -> a("float[self.width]"):
            return z(4)

    class Single:
        @checked
        @classmethod
        def build(cls, x: Row): ...

    Layer()(z(3))
    for call in (Layer(), Layer.static, Layer.build, Single.build):
        with broken("x: expected"):
            call(z((4, 4)))
    with broken("self.width=3"):
        _ = Layer().weight


@pytest.mark.parametrize("options", [{}, {"frozen": True}, {"slots": True}])
@pytest.mark.parametrize("checked_first", [False, True])
def test_dataclasses(options, checked_first):
    class Batch:
        x: Rows
        row: Row = dataclasses.field(default_factory=lambda: z(3))

        def first(self, axis) -> Row:
            return self.x.take(0, axis)

    record = dataclasses.dataclass(**options)
    cls = record(checked(Batch)) if checked_first else checked(record(Batch))
    assert cls(z((2, 3))).first(0).shape == (3,)
    with broken("Batch.row: .* T=4"):
        cls(z((2, 4)))
    if not checked_first:
        with broken(r"T=3 \(from self.x axis 1\)"):
            cls(z((2, 3))).first(1)


def test_named_tuples():
    @checked
    class Point(NamedTuple):
        x: Row
        y: Row

    assert Point(z(2), y=z(2)).x.shape == (2,)
    with broken("Point.y"):
        Point(z(2), z(3))


def test_generators_keep_their_protocol():
    closed = []

    @checked
    def echo(first: Row) -> Generator[Row, Row, a("int[]")]:
        try:
            while first is not None:
                with contextlib.suppress(KeyError):
                    first = yield first
            return np.array(1)
        finally:
            closed.append(True)

    assert inspect.isgeneratorfunction(echo)
    stream = echo(z(2))
    assert next(stream).shape == stream.send(z(2)).shape == stream.throw(KeyError()).shape
    with pytest.raises(StopIteration) as end:
        next(stream)
    assert end.value.value == 1
    next(stream := echo(z(2)))
    with broken("the sent value"):
        stream.send(z(3))
    next(stream := echo(z(2)))
    stream.close()
    assert len(closed) == 3


def test_above_a_context_manager():
    @checked
    @contextlib.contextmanager
    def holding(x: Row) -> Iterator[Row]:
        yield x

    with holding(z(2)) as held:
        assert held.shape == (2,)
    with broken("rank"):
        holding(z((2, 2)))


def test_dims_bind_across_yields():
    @checked
    def batches(sizes) -> Iterator[Rows]:
        for size in sizes:
            yield z((size, 3))

    assert len(list(batches([2, 2, 2]))) == 3
    with broken(r"yield\[2\]: .* B=2 \(from yield\[0\] axis 0\)"):
        list(batches([2, 2, 1]))


def test_iterators_are_checked_as_they_are_read():
    class Loader:
        name = "train"

        def __len__(self):
            return 2

        def __iter__(self):
            return iter([z(2), z(3)])

    @checked
    def first(rows: Iterable[Row], count=1) -> Iterator[Row]:
        if isinstance(rows, Loader):
            assert (len(rows), rows.name) == (2, "train")
        return (row for _, row in zip(range(count), rows, strict=False))

    for make in (Loader, lambda: iter(Loader()), lambda: (row for row in Loader())):
        assert len(list(first(make()))) == 1
        with broken(r"rows\[1\]"):
            list(first(make(), 2))
    with broken(r"rows\[1\]"):
        first([z(2), z(3)])


def test_async_functions():
    @checked
    async def fetch(x: Row, size) -> Row:
        await asyncio.sleep(0)
        return z(size)

    @checked
    async def stream(rows: AsyncIterator[Row], size) -> AsyncIterator[Row]:
        async for _ in rows:
            yield z(size)

    async def source():
        yield z(2)

    async def main():
        await asyncio.gather(*(fetch(z(n), n) for n in range(5)))
        assert len([row async for row in stream(source(), 2)]) == 1
        with broken("return"):
            await fetch(z(2), 3)
        with broken(r"yield\[0\]"):
            await anext(stream(source(), 3))

    assert inspect.iscoroutinefunction(fetch) and inspect.isasyncgenfunction(stream)
    asyncio.run(main())


def test_threads_and_recursion_have_their_own_dims():
    @checked
    def shrink(x: Row) -> Row:
        if len(x):
            shrink(x[1:])
        return x

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(lambda n: len(shrink(z(n))), range(100))) == list(range(100))


def test_postponed_annotations():
    ids = z((2, 3), int)
    assert postponed.defined_later({"ids": ids}) is ids
    assert postponed.with_local_types()([{"ids": ids[0]}]).shape == (1, 3)
    with broken("ids"):
        postponed.defined_later({"ids": ids[0]})
    with broken(r"samples\[1\]"):
        postponed.with_local_types()([{"ids": ids[0]}, {"ids": ids[0, 1:]}])
    with broken("rank"):
        postponed.class_for_type_checkers(z((1, 1)))


def test_an_undefined_annotation_is_not_passed_over_in_silence():
    @checked
    def step(batch: "OnlyForTypeCheckers"): ...  # noqa: F821

    with pytest.warns(UserWarning, match="'OnlyForTypeCheckers' is not defined"):
        step(1)


def test_the_variables_around_a_function_are_not_kept_alive():
    def define():
        big = z(3)

        @checked
        def fn(x: Row): ...

        return fn, weakref.ref(big)

    fn, reference = define()
    assert fn is not None and reference() is None


def test_jax_tracers_and_symbolic_sizes():
    @checked
    def shift(x: a("float[B, T+1]", jax.Array), by=1) -> a("float[B, T]", jax.Array):
        return x[:, by:]

    @checked
    def flip(x: a("float[B, T]", jax.Array)) -> a("float[T, B] in 0..1", jax.Array):
        return x.T

    x = np.zeros((4, 2, 3), "float32")
    assert jax.jit(jax.vmap(jax.grad(lambda x: shift(x).sum())))(x).shape == x.shape
    symbolic = jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, t + 3"), "float32")
    jax.eval_shape(shift, symbolic)
    jax.eval_shape(flip, symbolic)
    jax.eval_shape(lambda x: flip(x), symbolic)
    for argument in (x[0], symbolic):
        with broken("return"):
            jax.eval_shape(lambda x: shift(x, 2), argument)


@pytest.mark.filterwarnings("ignore:the result was checked only at")
@pytest.mark.parametrize("backend", ["numpy", "jax", "torch"])
def test_abstract_arrays(backend):
    @checked
    def same(x: a("float[B, T]", object), flip) -> a("float[B, T]", object):
        return x.T if flip else x

    spec = ShapeDtypeStruct((Dim("N"), "L"), "float32")
    assert eval_shape(lambda x: same(x, False), spec, backend=backend) == spec
    with broken("return"):
        eval_shape(lambda x: same(x, True), spec, backend=backend)


def test_switched_off_it_is_the_function_itself(monkeypatch):
    def fn(x: Row): ...

    assert checked(enabled=False)(fn) is fn
    monkeypatch.setenv("SHAPESPEC_CHECKS", "Off")
    assert checked(fn) is fn
    monkeypatch.setenv("SHAPESPEC_CHECKS", "maybe")
    with pytest.raises(ShapeSpecError, match="0 or 1"):
        checked(fn)


@pytest.mark.parametrize("target", ["int[B]", 3])
def test_only_functions_and_classes(target):
    with pytest.raises(ShapeSpecError, match="function or class"):
        checked(target)


def test_contracts_load_no_framework():
    code = (
        "import sys; from shapespec import Spec, check, checked; check(1, 'int[]');"
        "print({'jax', 'torch', 'rich', 'jaxtyping'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
