import collections
import dataclasses
import itertools
import pickle
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Annotated, Any, Generic, Literal, NamedTuple, NewType, NotRequired, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
import numpy.typing as npt
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from typing_extensions import ReadOnly, TypeAliasType, TypedDict

from shapespec import Dim, ShapeDtypeStruct, ShapeSpecError, Spec, check, spec_of
from shapespec.contracts import ContractError
from tests.contracts import postponed

Ids = Annotated[np.ndarray, Spec("int[B, T]")]
T = TypeVar("T")


def ints(*shape, dtype="int32"):
    return np.zeros(shape, dtype)


def problems(value, spec, **sizes):
    """Twice, as the second check may take the quick way."""
    found = []
    for _ in range(2):
        with pytest.raises(ContractError) as caught:
            check(value, spec, **sizes)
        found.append(list(map(str, caught.value.mismatches)))
    assert found[0] == found[1]
    return found[0]


@pytest.mark.parametrize(
    ("shape", "axes", "bound"),
    [
        ((2, 3), "B, T", {"B": 2, "T": 3}),
        ((), "", {}),
        ((0, 3), "B, _", {"B": 0}),
        ((4, 4), "N, N", {"N": 4}),
        ((9,), "T+1", {"T": 8}),
        ((9,), "2*T+1", {"T": 4}),
        ((9,), "T*T", {"T": 3}),
        ((3,), "10-T", {"T": 7}),
        ((3,), "T/2", {"T": 6}),
        ((3,), "T//2", {}),
        ((3, 7), "T//2, T", {"T": 7}),
        ((4, 7), "ceil(T/2), T", {"T": 7}),
        ((12, 3), "H*D, H", {"H": 3, "D": 4}),
        ((2, 3, 4), "*batch, D", {"batch": (2, 3), "D": 4}),
        ((4,), "*batch, D", {"batch": (), "D": 4}),
        ((2, 3, 4), "B, ..., D", {"B": 2, "D": 4}),
        ((1, 5), "#T, T", {"T": 5}),
        ((8,), "T%8==0", {"T": 8}),
    ],
)
def test_the_dims_that_a_shape_binds(shape, axes, bound):
    for _ in range(2):
        assert check(ints(*shape), f"int[{axes}]") == bound


@pytest.mark.parametrize(
    ("shape", "axes", "words"),
    [
        ((2, 3), "B", "its rank is 2, not 1"),
        ((2,), "B, ..., D", "not at least 2"),
        ((2, 3), "B, 4", "axis 1 is 3, not 4"),
        ((2, 3), "N, N", "N=2 (from value axis 0)"),
        ((0,), "T+1", "for no T"),
        ((7,), "2*T", "for no T"),
        ((4, 7), "T//2, T//4", "for no T"),
        ((4, 5), "A*B, A*B", "A*B is 4"),
        ((3, 7), "T/2, T", "7 is not divisible by 2"),
        ((3, 5, 0), "T//k, T, k", "zero"),
        ((9,), "T<=8", "T<=8 is false, as T=9"),
        ((2, 5), "#T, T", "T=5"),
    ],
)
def test_shapes_that_do_not_fit(shape, axes, words):
    (problem,) = problems(ints(*shape), f"int[{axes}]")
    assert words in problem


@given(
    st.lists(
        st.tuples(
            st.sampled_from(["A", "B", "A+1", "2*B", "A*B", "A//2", "#A", "A+B"]), st.integers(0, 6)
        ),
        min_size=1,
        max_size=4,
    )
)
def test_the_order_of_the_leaves_does_not_matter(leaves):
    def fits(order):
        try:
            check([ints(size) for _, size in order], [f"int[{axis}]" for axis, _ in order])
        except ContractError:
            return False
        return True

    def solves(a, b):
        sizes = {"A": a, "B": b, "A+1": a + 1, "2*B": 2 * b, "A*B": a * b, "A//2": a // 2}
        sizes |= {"#A": a, "A+B": a + b}
        return all(sizes[axis] == n or (axis, n) == ("#A", 1) for axis, n in leaves)

    (verdict,) = {fits(order) for order in itertools.permutations(leaves)}
    solvable = any(itertools.starmap(solves, itertools.product(range(14), repeat=2)))
    assert verdict >= solvable
    if {axis for axis, _ in leaves} >= {"A", "B"}:
        assert verdict == solvable


@pytest.mark.parametrize(
    ("family", "inside", "outside"),
    [
        ("int", ["int8", "uint64", ">i4"], ["bool", "float32", "timedelta64[s]"]),
        ("uint", ["uint8"], ["int8"]),
        ("sint", ["int8"], ["uint8"]),
        ("float", ["float16", "bfloat16", "float8_e5m2", "float64"], ["int32", "complex64"]),
        ("int32|bool", ["int32", "bool"], ["int64"]),
        ("any", ["bool", "complex64", "U3", "O"], []),
    ],
)
def test_dtype_families(family, inside, outside):
    for dtype in inside:
        assert check(ints(2, dtype=dtype), f"{family}[B]") == {"B": 2}
    for dtype in outside:
        assert "its dtype is" in problems(ints(2, dtype=dtype), f"{family}[B]")[0]


def test_every_kind_of_array():
    struct = ShapeDtypeStruct((2, 3), "bfloat16")
    real = torch.zeros(2, 3, dtype=torch.bfloat16), jnp.zeros((2, 3), "bfloat16")
    for array in (*real, struct, struct.to_jax(), struct.to_torch()):
        assert check(array, "bfloat16[B, T]") == {"B": 2, "T": 3}
        assert problems(array, "float32[B, T]")
    assert check(jax.random.split(jax.random.key(0), 3), "key[N]") == {"N": 3}


def test_python_and_numpy_scalars():
    for value, spec in ((3, "int32[]"), (0.5, "float[] in 0..1"), (np.float32(1), "float32[]")):
        assert check(value, spec) == {}
    assert problems(True, "int[]") and problems(3, "int[B]") and problems(1.5, "float[] in 0..1")


def test_the_array_class_counts():
    assert "a torch.Tensor, not a numpy.ndarray" in problems(torch.zeros(2, 3).long(), Ids)[0]
    assert check(ShapeDtypeStruct((2, 3), "int8"), Ids) == {"B": 2, "T": 3}
    assert check(ints(2), Annotated[jax.Array, Spec("int[B]")]) == {"B": 2}
    assert check(ints(2), Annotated[npt.NDArray[np.int32], Spec("int[B]")]) == {"B": 2}
    assert check(ints(2).sum(), Annotated[np.ndarray, Spec("int[]")]) == {}
    assert "got a list of 1" in problems([[1, 2]], Ids)[0]


def test_named_dims_in_specs():
    batch, length = Dim("N"), Dim("L")
    value = [ShapeDtypeStruct((batch, length + 1), "i4"), ShapeDtypeStruct((2 * length,), "i4")]
    assert check(value, ["int[B, T+1]", "int[2*T]"]) == {"B": batch, "T": length}
    assert problems(value, ["int[B, T]", "int[T]"])
    assert problems(ShapeDtypeStruct((Dim("L", min=9),), "i4"), "int[T<=8]")
    assert check(ints(8), ShapeDtypeStruct((Dim("T", max=8),), "i4")) == {"T": 8}
    assert problems(ints(9), ShapeDtypeStruct((Dim("T", max=8),), "i4"))


def test_sizes_known_beforehand():
    assert check(ints(4), "int[T//cp]", T=8, cp=np.int64(2)) == {"T": 8, "cp": 2}
    assert check(ints(2, 3), "int[*s]", dims={"s": (2, 3)}) == {"s": (2, 3)}
    assert "B=3 (from the caller)" in problems(ints(4), "int[B]", B=3)[0]
    with pytest.raises(ShapeSpecError, match="must be an int"):
        check(ints(4), "int[B]", B="4")


@pytest.mark.parametrize("convert", [np.asarray, torch.as_tensor, jnp.asarray])
@pytest.mark.parametrize("dtype", ["int32", "uint16", "float32"])
def test_value_ranges(convert, dtype):
    values = convert(np.array([0, 5, 9], dtype))
    assert check(values, "any[N] in 0..V-1", V=10) == {"V": 10, "N": 3}
    assert check(values[:0], "any[N] in 1..2") == {"N": 0}
    assert "outside 0..8" in problems(values, "any[N] in 0..V-1", V=9)[0]
    assert problems(values, "any[N] in 1..")


def test_nan_is_outside_every_range():
    assert "NaN" in problems(np.array([0.5, np.nan]), "float[N] in 0..")[0]


def test_the_ends_of_a_range_are_rounded_as_the_values_were():
    for clipped in (np.ones(2, "float32").clip(0, 0.1), torch.ones(2).bfloat16().clip(0, 0.1)):
        assert check(clipped, "float[N] in 0..0.1") == {"N": 2}
        assert problems(clipped, "float[N] in 0..0.099")


def test_only_real_numbers_have_a_range():
    for value in (np.array(["a"]), np.array([1j])):
        assert "only real numbers" in problems(value, "any[N] in 0..1")[0]


def test_a_dtype_must_hold_its_range():
    (problem,) = problems(ShapeDtypeStruct((2,), "uint16"), "int[N] in 0..99999")
    assert "uint16 holds only 0..65535" in problem
    assert problems(ints(2, dtype="uint16"), "int[N] in -100..9")


def test_values_are_read_only_for_a_range():
    class Spy(torch.Tensor):
        calls: list[str] = []  # noqa: RUF012

        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            cls.calls.append(func.__name__)
            return super().__torch_function__(func, types, args, kwargs)

    tensor = torch.zeros(3).as_subclass(Spy)
    check(tensor, "float[N] on cpu")
    assert set(Spy.calls) == {"__get__"}
    check(tensor, "float[N] in 0..1")
    assert "min" in Spy.calls


def test_ranges_pass_where_there_are_no_values():
    def traced(x):
        check(x, "int[N] in 5..6 on cuda")
        assert problems(constant, "int[N] in 5..6")
        return x

    constant = jnp.zeros(2, int)
    assert jax.jit(traced)(constant).shape == (2,)
    assert check(torch.zeros(2, device="meta"), "float[N] in 5..6") == {"N": 2}
    torch.vmap(lambda row: row * check(row, "float[N] in 5..6")["N"])(torch.zeros(2, 3))


def test_devices():
    for array in (ints(2), torch.zeros(2), jnp.zeros(2)):
        assert check(array, "any[N] on cpu") == {"N": 2}
        assert "it is on cpu" in problems(array, "any[N] on cuda")[0]


class Batch(TypedDict):
    ids: ReadOnly[Ids]
    mask: NotRequired[Annotated[np.ndarray | None, Spec("bool[B, T]")]]
    split: Literal["train", "test"]
    weight: float


def test_all_mismatches_come_together():
    batch = {
        "ids": ints(2, 3, dtype="f4"),
        "mask": ints(2, 4, dtype="?"),
        "splitt": "",
        "weight": "",
    }
    assert sorted(problems(batch, Batch)) == [
        'value["ids"]: expected int[B, T], got float32[2, 3]: its dtype is float32, not int',
        'value["mask"]: expected bool[B, T], got bool[2, 4]: axis 1 is 4, '
        'but T=3 (from value["ids"] axis 1)',
        "value[\"split\"]: missing, expected 'train' | 'test'; there is a 'splitt'",
        "value[\"weight\"]: expected float, got the str ''",
    ]


def test_typed_dicts():
    class Closed(TypedDict, closed=True):
        ids: Ids

    batch = {"ids": ints(2, 3), "split": "train", "weight": 1}
    for value in (batch, batch | {"mask": None, "more": 1}, collections.UserDict(batch)):
        assert check(value, Batch) == {"B": 2, "T": 3}
    assert len(problems(batch, Closed)) == 2


def test_postponed_annotations():
    class Longer(postponed.Batch):
        extra: "Ids"

    assert check({"ids": ints(2, 3)}, postponed.Batch) == {"B": 2, "T": 3}
    assert problems({"mask": ints(2, 3, dtype="?")}, postponed.Batch)
    assert problems({}, postponed.Sparse) and check({"ids": ints(1, 1)}, postponed.Sparse)
    assert len(problems({"ids": ints(2), "extra": ints(2)}, Longer)) == 2


@dataclasses.dataclass
class Pair(Generic[T]):
    left: T
    right: T


class Point(NamedTuple):
    x: Ids
    y: Ids


@dataclasses.dataclass
class Tree:
    ids: Ids
    children: "list[Tree]"


Two = TypeAliasType("Two", tuple[T, T], type_params=(T,))
Nested = TypeAliasType("Nested", "Ids | list[Nested]")


@pytest.mark.parametrize(
    ("hint", "make", "path"),
    [
        (list[Ids], lambda a, b: [a, a, b], "value[2]"),
        (Sequence[Ids], lambda a, b: (a, b), "value[1]"),
        (Iterable[Ids], lambda a, b: [a, b], "value[1]"),
        (collections.deque[Ids], lambda a, b: collections.deque([a, b]), "value[1]"),
        (tuple[Ids, ...], lambda a, b: (a, b), "value[1]"),
        (tuple[Ids, str, Ids], lambda a, b: [a, "", b], "value[2]"),
        (dict[str, Ids], lambda a, b: {"a": a, "b": b}, 'value["b"]'),
        (Mapping[int, list[Ids | None]], lambda a, b: {1: [None, a, b]}, "value[1][2]"),
        (Pair[Ids], Pair, "value.right"),
        (Point, Point, "value.y"),
        (Tree, lambda a, b: Tree(a, [Tree(a, [Tree(b, [])])]), "value.children[0].children[0].ids"),
        (Two[Ids], lambda a, b: (a, b), "value[1]"),
        (Nested, lambda a, b: [a, [[b]]], "value[1][0][0]"),
        (list[NewType("Tokens", Ids)], lambda a, b: [a, b], "value[1]"),
        ({"x": Ids, "y": [Spec("int[B, T]")]}, lambda a, b: {"x": a, "y": [b]}, 'value["y"][0]'),
        (Pair("int[B, T]", "int[B, T]"), Pair, "value.right"),
    ],
)
def test_every_leaf_of_every_container(hint, make, path):
    assert check(make(ints(2, 3), ints(2, 3)), hint) == {"B": 2, "T": 3}
    (problem,) = problems(make(ints(2, 3), ints(2, 4)), hint)
    assert problem.startswith(f"{path}: ")


def test_an_array_or_a_placeholder():
    @dataclasses.dataclass
    class Pointer:
        rank: int

    hint = list[Ids | Pointer]
    assert check([Pointer(1), ints(2, 3)], hint) == {"B": 2, "T": 3}
    assert "its rank is 1" in problems([ints(2)], hint)[0]
    assert "expected int[B, T] | Pointer, got None" in problems([None], hint)[0]


def test_a_union_is_settled_by_the_other_leaves():
    spec = ["int[B] | int[T]", "int[T] | int[2*T]", "int[B, T]"]
    assert check([ints(3), ints(6), ints(2, 3)], spec) == {"B": 2, "T": 3}
    assert check([ints(3), ints(3), ints(5)], ["int[B] | int[T]", "int[T]", "int[B] | int[2*B]"])
    assert problems([ints(4), ints(6), ints(2, 3)], spec)


def test_a_value_fits_its_own_spec():
    batch = {"ids": ints(2, 3), "texts": ["[CLS] a", "b [SEP]", "[X]"], "n": 3, "none": None}
    assert check(batch, spec_of(batch)) == {}
    assert "unexpected key" in problems(batch | {"more": 1}, spec_of(batch))[0]


@pytest.mark.parametrize(
    ("value", "spec", "words"),
    [
        ({"a": ints(2)}, {"a": "int32[B"}, "never closed"),
        (ints(2), 3, "expected a spec"),
        ([1], Annotated[list[int], Spec("int[N]")], "describes an array"),
        (iter([ints(2, 3)]), Iterator[Ids], "would use up its items"),
        (ints(2), list["Undefined"], "not defined"),  # noqa: F821
    ],
)
def test_what_cannot_be_checked_says_so(value, spec, words):
    with pytest.raises(ShapeSpecError, match=words):
        check(value, spec)


def test_cycles_are_refused():
    loop: list[Any] = []
    loop.append(loop)
    for spec in (Nested, loop):
        with pytest.raises(ShapeSpecError, match="contains itself"):
            check(loop, spec)


def test_the_error_is_short_and_survives_pickling():
    with pytest.raises(ContractError, match="and 950 more") as caught:
        check([ints(1)] * 1000, list[Ids])
    assert len(pickle.loads(pickle.dumps(caught.value)).mismatches) == 1000


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr])
def test_the_range_of_a_sparse_tensor_includes_its_zeros(layout):
    adjacency = (torch.eye(3) * 5).to_sparse(layout=layout)
    assert check(adjacency, "float[N, N] in 0..5") == {"N": 3}
    with pytest.raises(ContractError, match=r"values 0\.0\.\.5\.0"):
        check(adjacency, "float[N, N] in 1..5")
