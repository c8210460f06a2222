import copy
import dataclasses
import pickle
import subprocess
import sys

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis.extra import numpy as arrays

from shapespec import ShapeDtypeStruct, ShapeSpecError, spec_of


@given(arrays.array_shapes(min_dims=0, min_side=0), arrays.scalar_dtypes())
def test_agrees_with_numpy(shape, dtype):
    real, spec = np.empty(shape, dtype), ShapeDtypeStruct(list(shape), dtype)
    for name in ("shape", "dtype", "ndim", "size", "nbytes"):
        assert getattr(spec, name) == getattr(real, name)
    assert spec == spec_of(real) and hash(spec) == hash(spec_of(real)) and bool(spec)


@pytest.mark.parametrize(
    "spellings",
    [
        ("float32", np.float32, jnp.float32, torch.float, "torch.float", "Float32", "f4", "fp32"),
        ("int64", np.longlong, torch.long, np.dtype("q"), "torch.int64", int),
        ("bool", bool, np.bool_, torch.bool, jnp.bool_),
        ("bfloat16", "bf16", jnp.bfloat16, ml_dtypes.bfloat16, torch.bfloat16),
        ("float8_e4m3fn", jnp.float8_e4m3fn, torch.float8_e4m3fn),
        ("float8_e5m2", ml_dtypes.float8_e5m2, torch.float8_e5m2),
    ],
)
def test_spellings_of_a_dtype_are_one(spellings):
    (spec,) = {ShapeDtypeStruct((2,), spelling) for spelling in spellings}
    assert str(spec) == f"{spellings[0]}[2]"
    assert spec_of(spec.to_torch()) == spec == ShapeDtypeStruct.from_array(spec.to_jax())


def test_size_is_an_exact_python_int():
    spec = ShapeDtypeStruct(np.array([1 << 30] * 3, np.int32), "int16")
    assert spec.nbytes == 1 << 91 and type(spec.shape[0]) is int and len(spec) == 1 << 30


@pytest.mark.parametrize(
    ("arguments", "kind", "cause"),
    [
        (((-1, 3), "int8"), ValueError, "axis 0 is negative"),
        (((2, 2.0), "int8"), TypeError, "axis 1 .* float"),
        (((True,), "int8"), TypeError, "bool"),
        (((torch.tensor(True),), "int8"), TypeError, "axis 0"),
        (((None,), "int8"), TypeError, "None"),
        ((3, "int8"), TypeError, "sequence"),
        (("BT", "int8"), TypeError, "sequence"),
        ((range(1, 10**12), "int8"), ValueError, "at most 64"),
        (((2,),), TypeError, "dtype is required"),
        (((2,), "flaot32"), TypeError, "flaot32"),
        (((2,), dict), TypeError, "not a dtype"),
        (((2,), np.zeros(2)), TypeError, "pass its .dtype"),
        (((2,), torch.qint8), TypeError, "qint8"),
    ],
)
def test_bad_input_names_its_cause(arguments, kind, cause):
    with pytest.raises(kind, match=cause) as caught:
        ShapeDtypeStruct(*arguments)
    assert isinstance(caught.value, ShapeSpecError)


def test_it_is_a_frozen_dataclass_without_values():
    spec = ShapeDtypeStruct((), "int32")
    assert [field.name for field in dataclasses.fields(spec)] == ["shape", "dtype"]
    assert repr(dataclasses.replace(spec, shape=[8, 128])) == "int32[8, 128]"
    assert copy.copy(spec) == copy.deepcopy(spec) == spec != "int32[]"
    with pytest.raises(dataclasses.FrozenInstanceError):
        spec.shape = (1,)
    for use in (len, np.asarray):
        with pytest.raises(TypeError):
            use(spec)


def test_it_is_a_dict_key_in_another_process():
    code = (
        "import pickle, sys; from shapespec import ShapeDtypeStruct as S;"
        "assert pickle.load(sys.stdin.buffer)[S((2, 'T'), 'bfloat16')] == 1"
    )
    data = pickle.dumps({ShapeDtypeStruct((2, "T"), torch.bfloat16): 1})
    assert subprocess.run([sys.executable, "-c", code], input=data).returncode == 0


def test_it_goes_straight_into_jax():
    result = jax.eval_shape(jnp.matmul, *[ShapeDtypeStruct((4, 4), "bfloat16")] * 2)
    assert spec_of(result) == ShapeDtypeStruct((4, 4), "bfloat16")
