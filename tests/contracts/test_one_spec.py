"""A batch is declared once, and used everywhere."""

import copy
import dataclasses
import pickle
from typing import Annotated, Any, NotRequired, TypedDict

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from shapespec import Dim, ShapeDtypeStruct, Spec, SpecDataset, check, eval_shape, spec_of
from shapespec.contracts import ContractError, example, spec_tree, strategy, unbatch_spec
from shapespec.core.errors import InconclusiveError

pytestmark = pytest.mark.filterwarnings("ignore::shapespec.SampledShapeWarning")


class Batch(TypedDict):
    ids: Annotated[Any, Spec("int32[B, T+1] in 0..V-1")]
    weights: Annotated[Any, Spec("float[B, T] in 0.5..2 where T>=2, T<=12, T%2==0")]
    mask: NotRequired[Annotated[Any, Spec("bool[B, T]")]]


@dataclasses.dataclass
class Pair:
    left: Annotated[Any, Spec("bfloat16[*lead, N] in -1..1")]
    right: Annotated[Any, Spec("uint8[M] | int32[M, 2] where M<N")]


def test_a_spec_shows_its_parts():
    spec = Spec("int32[B, T+1, 3, ...] in 0..V-1 on cuda")
    assert spec.dtype == np.int32 and spec.device == "cuda"
    assert spec.dims == (Dim("B"), Dim("T") + 1, 3, "...") and spec.range == (0, Dim("V") - 1)
    assert (Spec("float[]").dtype, Spec("float[]").range) == ("float", None)
    with pytest.raises(AttributeError):
        spec.dtype = "int64"
    union = Spec("int32[B] | int64[B, 1]")
    assert [len(each.dims) for each in union.alternatives] == [1, 2]
    with pytest.raises(ValueError, match="alternatives"):
        assert union.dims


@pytest.mark.parametrize("backend", ["numpy", "jax", "torch"])
@pytest.mark.parametrize("declared", [Batch, spec_tree(Batch)], ids=["type", "tree"])
def test_into_eval_shape(declared, backend):
    result = eval_shape(lambda b: b["ids"][:, 1:] > b["weights"], declared, backend=backend)
    assert str(result) == "bool[B, T]" and result.shape[1].bounds == (2, 12)


def test_into_a_dataset():
    sample = unbatch_spec(Batch)
    data = SpecDataset(sample, 50, sizes={"V": 100})
    assert {check(each, sample, V=100)["T"] for each in data} == {2, 4, 6, 8, 10, 12}
    assert max(each["ids"].max() for each in data) == 99
    with pytest.raises(ValueError, match="V has no size"):
        SpecDataset(sample, 5)


@pytest.mark.parametrize("backend", ["numpy", "jax", "torch"])
@pytest.mark.parametrize("spec", [Batch, Pair])
@settings(max_examples=15, deadline=None)
@given(data=st.data())
def test_drawn_values_fit(spec, backend, data):
    value = data.draw(strategy(spec, backend=backend, V=7))
    assert check(value, spec, V=7)["V"] == 7


def test_attrs_and_pydantic_classes():
    attrs, pydantic = pytest.importorskip("attrs"), pytest.importorskip("pydantic")
    vector = Annotated[np.ndarray, Spec("int[N]")]

    @attrs.define
    class Attrs:
        x: vector
        name: str = "train"

    class Model(pydantic.BaseModel, arbitrary_types_allowed=True):
        x: vector
        name: str = "train"

    for cls in (Attrs, Model):
        assert check(example(cls, N=3), cls) == {"N": 3} and example(cls).name == "train"
        with pytest.raises(ContractError, match=r"value\.x"):
            check(cls(x=np.zeros(5)), cls)


def test_arrow_and_datasets(tmp_path):
    datasets, pa = pytest.importorskip("datasets"), pytest.importorskip("pyarrow")
    parquet = pytest.importorskip("pyarrow.parquet")
    table = pa.table(
        {
            "ids": pa.array([[1], [2, 3]], pa.list_(pa.int32())),
            "point": pa.array([[0, 1], [2, 3]], pa.list_(pa.float32(), 2)),
            "meta": [{"ok": True}, {"ok": False}],
            "text": ["a", "b"],
        }
    )
    wanted = "{'ids': int32[2, ids_len], 'point': float32[2, 2], 'meta': {'ok': bool[2]}, "
    wanted += "'text': object[2]}"
    parquet.write_table(table, tmp_path / "t.parquet")
    data = datasets.Dataset(table)
    for source in (table, parquet.ParquetFile(tmp_path / "t.parquet"), data):
        assert str(spec_of(source)) == wanted
    for source in (table.schema, data.features, data.to_iterable_dataset()):
        assert str(spec_of(source)) == wanted.replace("[2", "[rows")
    features = datasets.Features({"image": datasets.Array2D((None, 4), "uint8")})
    assert str(spec_of(features)["image"]) == "uint8[rows, image_len, 4]"


def test_weak_type_and_sharding():
    sharding = jax.NamedSharding(jax.make_mesh((1,), ("d",)), jax.P("d"))
    theirs = jax.ShapeDtypeStruct((8,), jnp.float32, sharding=sharding, weak_type=True)
    ours, plain = spec_of(theirs), ShapeDtypeStruct((8,), "float32")
    assert ours.to_jax() == copy.deepcopy(ours).to_jax() == theirs
    assert ours == plain and hash(ours) == hash(plain) and len(dataclasses.fields(ours)) == 2
    assert pickle.loads(pickle.dumps(ours)).weak_type and spec_of(jnp.ones(2)).sharding is None
    scale, x = spec_of(jnp.asarray(0.1)), ShapeDtypeStruct(("B",), "bfloat16")
    assert eval_shape(jnp.multiply, scale, x, backend="jax").dtype == jnp.bfloat16
    assert eval_shape(jnp.sin, scale, backend="jax").weak_type


def test_cut_and_padded_to_a_length():
    def fix(x):
        return np.pad(x[:128], (0, max(0, 128 - len(x))))

    assert eval_shape(fix, ShapeDtypeStruct(("T",), "int64")).shape == (128,)


def test_a_module_on_the_meta_device():
    with torch.device("meta"):
        layer = torch.nn.TransformerEncoderLayer(8, 2, batch_first=True)
    assert eval_shape(layer, ShapeDtypeStruct((2, 5, 8), "float32")).shape == (2, 5, 8)
    assert all(weight.is_meta for weight in layer.parameters())


def test_a_llama_with_its_mask_and_cache():
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 4, "vocab_size": 99}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(num_hidden_layers=1, **sizes))
    ids = ShapeDtypeStruct(("B", "T"), "int64")
    result = eval_shape(model, input_ids=ids, attention_mask=ids)
    assert str(result.past_key_values.layers[0].keys) == "float32[B, 4, T, 16]"


def test_both_sides_of_a_branch_must_agree():
    def scaled(mask, other):
        assert mask.any()
        return mask if mask.all() else other(mask)

    mask = ShapeDtypeStruct((2, 3), "bool")
    assert eval_shape(scaled, mask, torch.logical_not, backend="torch") == mask
    with pytest.raises(InconclusiveError, match="the other"):
        eval_shape(scaled, mask, torch.t, backend="torch")
