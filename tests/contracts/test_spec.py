import copy
import pickle
from typing import Annotated

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from shapespec import Dim, ShapeDtypeStruct, ShapeSpecError, Spec


@pytest.mark.parametrize(
    ("text", "canonical"),
    [
        ("int32[B,T]", "int32[B, T]"),
        ("  Int32 [ B , T + 1 , ]\n", "int32[B, T+1]"),
        ("float32[]", "float32[]"),
        ("[B]", "any[B]"),
        ("bf16[B]", "bfloat16[B]"),
        ("f16|f32[B]", "float16|float32[B]"),
        ("i32|u16|c64[B]", "int32|uint16|complex64[B]"),
        ("torch.long[B]", "int64[B]"),
        ("(int32 | int64)[B]", "int32|int64[B]"),
        ("int|int32|uint[B]", "int[B]"),
        ("int32[B] | float32[B, 1]", "int32[B] | float32[B, 1]"),
        ("float[..., _]", "float[..., _]"),
        ("float[batch..., D]", "float[*batch, D]"),
        ("float[#*batch, #D]", "float[#*batch, #D]"),
        ("float[min(T, 512), ceil(T / 8)]", "float[min(T,512), ceil(T/8)]"),
        ("float[in, out]", "float[in, out]"),
        ("int[2 <= T <= 8]", "int[T] where 2<=T<=8"),
        (
            "int[T] where T % cp == 0 on GPU in -100..V-1",
            "int[T] in -100..V-1 on cuda where T%cp==0",
        ),
        ("float[x2y+1] in 1e-5..1e3", "float[x2y+1] in 1e-05..1000.0"),
        ("float[B] in 0.5..", "float[B] in 0.5.."),
        ("datetime64[s][N]", "datetime64[s][N]"),
    ],
)
def test_spellings_have_one_canonical_text(text, canonical):
    assert str(Spec(text)) == canonical
    assert Spec(canonical) == Spec(text)


@pytest.mark.parametrize(
    ("text", "words", "at"),
    [
        ("int32", "shape is missing", 5),
        ("", "shape is missing", 0),
        ("flaot32[B]", "did you mean 'float32'", 0),
        ("int32[B T]", "commas", 8),
        ("int32[B,, T]", "size is missing", 8),
        ("int32[B", "never closed", 5),
        ("int32[-1]", "'_' stands for any", 6),
        ("int32[2.5]", "whole number", 6),
        ("int32[..., *rest]", "at most one", 11),
        ("int32[B] extra", "after the shape", 9),
        ("int32[B] on cdua", "a device is", 12),
        ("int32[B] in 5..1", "empty", 12),
        ("int32[B] in 0..1 in 0..2", "twice", 17),
        ("int32[B] where B", "compares", 15),
        ("int32[1//0]", "zero", 6),
        ("int32[9**9**9]", "out of range", 6),
        ("int32[B, print(B)]", "a size is made of", 9),
        ("int32[T # length]", "'#'", 8),
        ("int32[2T]", "2\\*T", 7),
        ("int32[B] |", "shape is missing", 10),
    ],
)
def test_a_bad_spec_points_at_its_fault(text, words, at):
    with pytest.raises(ShapeSpecError, match=words) as caught:
        Spec(text)
    assert str(caught.value).splitlines()[-1] == "  " + " " * at + "^"


def test_nothing_in_a_spec_is_executed(tmp_path):
    with pytest.raises(ShapeSpecError):
        Spec(f"int32[open({str(tmp_path / 'made')!r}, 'w')]")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "text", ["int32[" + "B, " * 65 + "]", "int32[" + "(" * 900 + "]", "int32[B]" * 10**5]
)
def test_a_huge_spec_is_refused(text):
    with pytest.raises(ShapeSpecError, match="at most"):
        Spec(text)


@given(st.lists(st.sampled_from([*"[](),|*#_.+-/%<=0 7{}\0'", "int", "B", "...", " in ", " on "])))
def test_any_text_is_a_spec_that_reads_back_or_our_error(pieces):
    for text in ("".join(pieces), f"int[{''.join(pieces)}]"):
        try:
            spec = Spec(text)
        except ShapeSpecError:
            continue
        assert Spec(str(spec)) == spec


def test_keywords_say_the_same_as_text():
    expected = Spec("int[T] in 0..9 on cuda:1 where T<=8, T>2")
    assert Spec("int[T<=8]", range=range(10), device="cuda:1", where="T > 2") == expected
    assert Spec("int[T]", range=(0, 9), device="cuda:1", where=["T<=8", "T>2"]) == expected
    assert Spec("float[T]", range=(0, float("inf"))) == Spec("float[T] in 0..")


def test_a_struct_or_an_array_gives_its_spec():
    length = Dim("T", max=64, multiple_of=8)
    assert Spec(ShapeDtypeStruct((2, length + 1), "i4")) == Spec(
        "int32[2, T+1] where T<=64, T%8==0"
    )
    assert Spec(np.zeros((2, 3), ">i2")) == Spec("int16[2, 3]")


@pytest.mark.parametrize("make", [lambda: Spec(3), lambda: Spec("int[B]", range=5)])
def test_arguments_of_the_wrong_type(make):
    with pytest.raises(ShapeSpecError):
        make()


def test_a_spec_is_a_value():
    spec = Spec("int[B, T+1] in 0..9")
    assert pickle.loads(pickle.dumps(spec)) == copy.deepcopy(spec) == spec
    assert len({Annotated[int, spec], Annotated[int, Spec(str(spec))]}) == 1
    assert repr(spec) == "Spec('int[B, T+1] in 0..9')"


@pytest.mark.parametrize(("word", "choice"), [("i8", "int8 or int64"), ("u8", "uint8 or uint64")])
def test_a_width_that_may_be_bits_or_bytes_is_refused(word, choice):
    with pytest.raises(ShapeSpecError, match=choice):
        Spec(f"{word}[B]")
