"""Jagged tensors and TensorDicts."""

import pytest
import torch

from shapespec import ShapeDtypeStruct as S
from shapespec import ShapeSpecError, check, eval_shape, spec_of, trace_loader
from shapespec.contracts import ContractError


def ragged(*lengths, layout=torch.jagged):
    return torch.nested.nested_tensor([torch.zeros(n, 3) for n in lengths], layout=layout)


def test_a_jagged_axis_is_a_dim_that_only_tensors_of_the_same_offsets_share():
    x, y = ragged(2, 4), ragged(2, 5)
    assert spec_of(x) == spec_of(x * 2) == S((2, str(x.shape[1]), 3), "float32") != spec_of(y)
    assert check([x, x * 2], ["float[B, T, 3]"] * 2)["B"] == 2
    for value, spec in (([x, y], ["float[B, T, 3]"] * 2), (x, "float[B, 4, 3]")):
        with pytest.raises(ContractError, match="axis 1"):
            check(value, spec)
    assert [variant.spec for variant in trace_loader([x, y]).variants] == [S((2, "j", 3), "f4")]


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested")
def test_a_strided_nested_tensor_names_the_layout_that_has_a_shape():
    with pytest.raises(ShapeSpecError, match=r"layout=torch\.jagged"):
        spec_of(ragged(2, 4, layout=torch.strided))


def test_a_tensordict_is_a_dict_of_its_entries():
    tensordict = pytest.importorskip("tensordict")
    entries = {"x": torch.zeros(5, 3), "inner": {"ids": torch.arange(5)}}
    batch = tensordict.TensorDict(entries, [5])
    assert spec_of(batch) == spec_of(entries) == trace_loader([batch]).spec
    for _ in range(2):
        assert check(batch, {"x": "float[B, 3]", "inner": {"ids": "int[B]"}}) == {"B": 5}
    with pytest.raises(ContractError, match=r'value\["inner"\]: unexpected key'):
        check(batch, {"x": "float[B, 3]"})

    def fn(given, x):
        return tensordict.TensorDict({"y": x.sum(1)}, given.batch_size)

    assert eval_shape(fn, batch, S((5, 3), "f4"), backend="torch") == {"y": S((5,), "f4")}


def test_a_tensorclass_is_a_dataclass_of_its_fields():
    @pytest.importorskip("tensordict").tensorclass
    class Batch:
        x: torch.Tensor

    batch = Batch(torch.zeros(5, 3), batch_size=[5])
    assert spec_of(batch).x == S((5, 3), "float32") and check(batch, spec_of(batch)) == {}


def test_torch_code_under_the_default_backend_is_told_of_the_other():
    with pytest.raises(ShapeSpecError, match='pass backend="torch"'):
        eval_shape(lambda x: torch.relu(x), S((2,), "float32"))
