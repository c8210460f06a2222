import pickle

import numpy as np
import pytest
import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

from shapespec import Dim, ShapeSpecError, SpecDataset, dry_run, spec_of, trace_loader
from shapespec import ShapeDtypeStruct as S

T = Dim("T", min=4, max=32, multiple_of=4)
SAMPLE = {"ids": S((T,), "int64"), "next": S(("T + 1",), "int32"), "label": S((), "int64")}


def test_dims_vary_together_within_their_bounds():
    samples = list(SpecDataset(SAMPLE, 200))
    assert {len(sample["ids"]) for sample in samples} == set(range(4, 33, 4))
    assert all(len(sample["next"]) == len(sample["ids"]) + 1 for sample in samples)


def test_both_ends_of_a_range_occur():
    data = SpecDataset(SAMPLE, 2, ranges={"ids": range(50257), "label": (-3, 10**12)})
    assert all((s["ids"].min(), s["ids"].max()) == (0, 50256) for s in data)
    assert [int(sample["label"]) for sample in data] == [-3, 10**12]


def test_samples_depend_only_on_the_seed_and_the_index():
    data = SpecDataset(SAMPLE, 10**12, ranges=(0, 999))
    twin = pickle.loads(pickle.dumps(data))
    assert np.array_equal(data[-1]["ids"], twin[10**12 - 1]["ids"])
    other = SpecDataset(SAMPLE, 5, ranges=(0, 999), seed=1)
    assert not np.array_equal(data[1]["ids"], other[1]["ids"])
    with pytest.raises(IndexError):
        other[5]


@pytest.mark.parametrize("backend", ["numpy", "torch"])
@pytest.mark.parametrize("dtype", ["bool", "uint8", "uint64", "float16", "bfloat16", "complex64"])
def test_samples_have_their_spec(dtype, backend):
    spec = (S((2, 0), dtype), {"a": S((), dtype), "b": S((3, 2), dtype)}, "kept")
    assert spec_of(SpecDataset(spec, 3, backend=backend)[2]) == spec


def padding_loader(top):
    data = SpecDataset(
        S(("L",), "int64"), 1001, ranges=(0, top), sizes={"L": (2, 9)}, backend="torch"
    )
    return DataLoader(data, 4, True, collate_fn=lambda rows: pad_sequence(rows, batch_first=True))


def test_in_trace_loader():
    trace = trace_loader(padding_loader(99))
    assert (str(trace.spec), trace.ranges, trace.findings) == (
        "int64[B, T]",
        {"batch": (0, 99)},
        [],
    )


@pytest.mark.parametrize(("top", "codes"), [(99, []), (100, ["index-range"])])
def test_a_dry_run_catches_ids_past_the_vocabulary(top, codes):
    def job():
        embed = torch.nn.Embedding(100, 4).cuda()
        for ids in padding_loader(top):
            embed(ids.cuda()).sum().backward()

    assert [finding.code for finding in dry_run(job).findings] == codes


@pytest.mark.parametrize(
    ("spec", "length", "options", "message"),
    [
        (S(("N",), "int8"), 1, {}, "N has no upper bound"),
        (SAMPLE, -1, {}, "length must not be negative"),
        (SAMPLE, 2.0, {}, "length must be an int"),
        (SAMPLE, 1, {"ranges": {"idz": (0, 1)}}, "did you mean 'ids'"),
        (SAMPLE, 1, {"ranges": {"ids": 50}}, "a pair"),
        (SAMPLE, 1, {"ranges": range(0)}, "empty"),
        (SAMPLE, 1, {"sizes": {"T": 5}}, "no size fits"),
        (SAMPLE, 1, {"sizes": {"Q": 5}}, "no dim"),
        (S((2,), "uint16"), 1, {"ranges": range(100_000)}, "can't hold"),
        ({"x": "text"}, 1, {}, "needs an array"),
    ],
)
def test_bad_arguments(spec, length, options, message):
    with pytest.raises(ShapeSpecError, match=message):
        SpecDataset(spec, length, **options)
