import gc
import itertools
import json
import multiprocessing
import random
import tracemalloc
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, IterableDataset, RandomSampler, TensorDataset

from shapespec import ShapeDtypeStruct as S
from shapespec import ShapeSpecError, spec_of, trace_loader
from tests.run.loaders.data import Rows, SizedStream, Stream, marked_line


def padded(rows):
    ids = pad_sequence(rows, batch_first=True)
    return {"ids": ids, "mask": ids > 0, "lengths": torch.tensor([len(row) for row in rows])}


@pytest.mark.parametrize("shuffle", [False, True])
def test_last_batch_of_a_million_from_a_bounded_sample(shuffle):
    data = Rows(1_000_001)
    trace = trace_loader(DataLoader(data, batch_size=8, shuffle=shuffle))
    assert [v.spec["x"] for v in trace.variants] == [S((8, 3), "float32"), S((1, 3), "float32")]
    assert trace.variants[1].batch == 125_000
    assert str(trace.spec["x"]) == "float32[B, 3]"
    assert trace.spec["x"].shape[0].bounds == (1, 8)
    assert trace.ranges == {'batch["y"]': (0, 1)}
    assert (trace.length, trace.last_batch, trace.complete) == (125_001, "read", False)
    assert len(data.reads) < 1100
    assert {i // 100_000 for i in data.reads} >= set(range(10))
    assert trace.findings == []
    json.dumps(trace.to_dict())


@settings(max_examples=40)
@given(st.integers(1, 700), st.integers(1, 5), st.booleans(), st.booleans(), st.booleans())
def test_agrees_with_the_real_epoch(length, size, drop_last, shuffle, full):
    loader = DataLoader(TensorDataset(torch.zeros(length, 2)), size, shuffle, drop_last=drop_last)
    real = [spec_of(batch) for batch in loader]
    trace = trace_loader(loader, full=full)
    assert trace.length == len(real)
    assert {str(v.spec) for v in trace.variants} == set(map(str, real))
    assert [f.code for f in trace.findings] == ([] if real else ["empty-epoch"])


def test_axes_that_vary_together_share_a_name():
    loader = DataLoader(Rows(1001, lambda i: torch.ones(2 + i % 37).long()), 4, collate_fn=padded)
    texts = trace_loader(loader).to_dict()["spec"]
    assert list(texts.values()) == ["int64[B, T]", "bool[B, T]", "int64[B]"]
    batches = [{"a": np.zeros((n, 2)), "b": np.zeros((m, n))} for n, m in [(1, 1), (2, 3), (3, 2)]]
    assert str(trace_loader(batches).spec) == "{'a': float64[B, 2], 'b': float64[T, B]}"


def test_the_batch_axis_may_come_second():
    loader = DataLoader(Rows(11, lambda i: torch.ones(9 + i)), 4, collate_fn=pad_sequence)
    assert str(trace_loader(loader).spec) == "float32[T, B]"


def test_the_sample_is_seeded():
    def reads(seed):
        torch.manual_seed(seed)
        data = Rows(10_000)
        trace_loader(DataLoader(data, 2, shuffle=True))
        return data.reads

    assert reads(1) == reads(2)


def test_full_finds_the_one_odd_batch_and_batches_bounds_the_sample():
    data = Rows(3000, lambda i: torch.tensor([7 if i == 1234 else 1]))
    trace = trace_loader(DataLoader(data, 2), full=True)
    assert trace.complete and trace.ranges == {"batch": (1, 7)}
    assert trace_loader(DataLoader(data, 2), batches=10).batches_read <= 11


def test_full_keeps_memory_constant():
    def peak(count):
        tracemalloc.start()
        trace = trace_loader((np.zeros(1 + n, "int8") for n in range(count)), full=True)
        assert trace.spec.shape[0].bounds == (1, count)
        size = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return size

    peak(300)
    assert peak(3000) < 2 * peak(300)


def test_progress_bar_on_a_terminal(monkeypatch, capsys):
    monkeypatch.setenv("FORCE_COLOR", "1")
    trace_loader([np.zeros(2)] * 30, full=True)
    assert "30/30" in capsys.readouterr().err


class Buckets:
    """Claims more batches than it has, and shuffles in place."""

    def __init__(self, length):
        self.order, self.rng, self.epoch = list(range(length)), random.Random(3), 0

    def __len__(self):
        return len(self.order) // 3 + 50

    def __iter__(self):
        self.epoch += 1
        self.rng.shuffle(self.order)
        return (self.order[i : i + 3] for i in range(0, len(self.order), 3))


def test_custom_sampler_gives_its_true_last_batch():
    trace = trace_loader(DataLoader(Rows(3001), batch_sampler=Buckets(3001)))
    assert (trace.length, trace.spec["x"].shape[0].bounds) == (1001, (1, 3))
    assert "len() says 1,050" in trace.notes[0]


def test_a_sampler_that_stands_for_forever_is_not_walked():
    data = Rows(10)
    sampler = RandomSampler(data, replacement=True, num_samples=10**10)
    trace = trace_loader(DataLoader(data, 48, sampler=sampler))
    assert (trace.last_batch, len(trace.variants)) == ("not reached", 1)


NOISE = np.random.default_rng(5)


def noisy(i):
    return torch.tensor([i, NOISE.random(), random.random(), np.random.rand(), torch.rand(())])


class Epochs(IterableDataset):
    def __init__(self):
        self.epoch = 0

    def __iter__(self):
        self.epoch += 1
        return iter(range(self.epoch, 20))


@pytest.mark.parametrize(
    "build",
    [
        lambda: DataLoader(Rows(50, noisy), 4, shuffle=True),
        lambda: DataLoader(Rows(50, noisy), 4, True, generator=torch.Generator().manual_seed(1)),
        lambda: DataLoader(Rows(50, noisy), batch_sampler=Buckets(50)),
        lambda: DataLoader(Epochs(), 4),
        lambda: DataLoader(Rows(50, noisy), 4, True, num_workers=1, persistent_workers=True),
    ],
)
def test_a_traced_loader_trains_as_an_untraced_one(build):
    def epoch(traced):
        random.seed(1), np.random.seed(1), torch.manual_seed(1)
        NOISE.bit_generator.state = np.random.default_rng(5).bit_generator.state
        loader = build()
        if traced:
            assert trace_loader(loader).notes == [] or isinstance(loader.batch_sampler, Buckets)
        return [batch.tolist() for batch in loader]

    assert epoch(traced=True) == epoch(traced=False)


class Counted(IterableDataset):
    """Counts its passes in each place that is not its `__dict__`."""

    class Slotted:
        __slots__ = ("passes",)

        def __init__(self):
            self.passes = 0

    passes = 0

    def __init__(self):
        self.shared, self.tensor = multiprocessing.Value("i", 0), torch.tensor(0).share_memory_()
        self.slotted = self.Slotted()

    def __iter__(self):
        global PASSES
        PASSES += 1
        Counted.passes += 1
        self.shared.value += 1
        self.slotted.passes += 1
        self.tensor += 1
        return iter(range(8))


PASSES = 0


@pytest.mark.parametrize("workers", [0, 1])
def test_counts_outside_the_attributes_are_put_back(workers):
    data = Counted()
    assert trace_loader(DataLoader(data, 4, num_workers=workers)).batches_read == 2
    counts = PASSES, Counted.passes, data.shared.value, data.slotted.passes, data.tensor.item()
    assert counts == (0, 0, 0, 0, 0)


@pytest.mark.parametrize("workers", [0, 1])
def test_mosaic_s_dataset_stays_in_its_epoch(tmp_path, workers):
    streaming = pytest.importorskip("streaming")
    with streaming.MDSWriter(out=str(tmp_path), columns={"n": "int"}) as writer:
        for n in range(64):
            writer.write({"n": n})

    def epochs(look):
        data = streaming.StreamingDataset(local=str(tmp_path), batch_size=4, shuffle=True)
        loader = streaming.StreamingDataLoader(data, batch_size=4, num_workers=workers)
        look(loader)
        first = [batch["n"].tolist() for batch in loader]
        look(loader)
        return first, loader.state_dict(), [batch["n"].tolist() for batch in loader]

    expected = epochs(lambda loader: None)
    gc.collect()  # which frees the folder's shared memory
    assert epochs(lambda loader: trace_loader(loader, batches=3)) == expected


@pytest.mark.parametrize("convert", [np.asarray, torch.as_tensor])
def test_each_field_of_a_wide_batch_has_its_own_range(convert):
    values = np.random.default_rng(0).integers(-1000, 1000, (5, 20, 3))
    trace = trace_loader([{f"f{n}": convert(row) for n, row in enumerate(b)} for b in values])
    expected = zip(values.min((0, 2)), values.max((0, 2)), strict=True)
    assert list(trace.ranges.values()) == list(expected)
    assert [variant.count for variant in trace.variants] == [5]


def test_a_running_pass_keeps_its_position_and_no_worker_is_left():
    loader = DataLoader(range(40), 4, num_workers=1, persistent_workers=True)
    running = iter(loader)
    next(running)
    before = set(multiprocessing.active_children())
    assert trace_loader(loader).complete
    assert set(multiprocessing.active_children()) <= before
    assert next(running).tolist() == [4, 5, 6, 7]
    running._shutdown_workers()  # or it lives until the collector comes, into other tests


def test_one_shot_iterators_are_owned_up_to():
    endless = ({"x": np.zeros((2, 3))} for _ in itertools.count())
    trace = trace_loader(endless)
    assert (trace.length, trace.last_batch) == (None, "not reached")
    assert "one-shot" in str(trace)
    assert next(endless)["x"].shape == (2, 3)

    class Holder(IterableDataset):
        def __init__(self):
            self.rows = (n for n in range(9))

        def __iter__(self):
            return self.rows

    assert "`rows` is a one-shot" in trace_loader(DataLoader(Holder(), 2)).notes[0]
    rewindable = iter([np.zeros(1), np.zeros(2)])
    assert trace_loader(rewindable).notes == [] and len(list(rewindable)) == 2


@pytest.mark.parametrize(
    ("data", "last"),
    [(Stream(101), "read"), (SizedStream(4001), "read"), (SizedStream(10**7 + 1), "inferred")],
)
def test_iterable_datasets_reach_their_last_batch(data, last):
    trace = trace_loader(DataLoader(data, 4))
    assert (trace.last_batch, trace.spec["x"].shape[0].bounds) == (last, (1, 4))
    assert trace.length == data.length // 4 + 1


def test_wrappers_and_subclasses_are_traced_by_what_they_yield():
    class Wrapper:
        def __init__(self, loader):
            self.loader = loader

        def __len__(self):
            return len(self.loader)

        def __iter__(self):
            return (batch["x"].half() for batch in self.loader)

    class Subclass(DataLoader):
        def __iter__(self):
            for batch in super().__iter__():
                yield batch["x"].half()

    for loader in (Wrapper(DataLoader(Rows(10**6 + 1), 4)), Subclass(Rows(10**6 + 1), 4)):
        trace = trace_loader(loader)
        assert (str(trace.spec), trace.length, trace.notes) == ("float16[B, 3]", 250_001, [])


@dataclass
class TensorPointer:
    group_rank: int


def test_leaves_that_are_no_arrays_stay():
    def collate(rows):
        return {"ids": TensorPointer(0), "text": ["a"] * len(rows), "y": torch.tensor(rows)}

    trace = trace_loader(DataLoader(range(8), 4, collate_fn=collate))
    assert trace.spec["ids"] == TensorPointer(0) and len(trace.variants) == 1
    assert list(trace.to_dict()["spec"].values()) == ["TensorPointer", "list[str]", "int64[4]"]


def test_arrays_of_other_kinds():
    import jax.numpy as jnp

    trace = trace_loader({"x": jnp.arange(8 * n).reshape(n, 8)} for n in (3, 3, 1))
    assert (str(trace.spec["x"]), trace.findings) == ("int32[B, 8]", [])
    assert trace.ranges == {'batch["x"]': (0, 23)}
    unreadable = [torch.eye(8).long().to_sparse(), torch.ones(8, 8).long().to("meta")]
    trace = trace_loader(unreadable)
    assert (str(trace.spec), trace.findings) == ("int64[8, 8]", [])


def test_what_cannot_be_joined_is_noted():
    batches = [None, {"x": np.zeros(2, "f4")}, {"x": np.zeros(2, "f8"), "w": np.zeros(1, "f4")}]
    trace = trace_loader(batches)
    assert str(trace.spec) == "{'x': float32[2], 'w': float32[1]}"
    assert len(trace.variants) == 3
    assert 'batch["x"] is float64[2] in batch 2' in trace.notes[0]


def image(i):
    return {"image": torch.zeros(3, 16, 16), "label": 1}


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize(
    ("odd", "message"),
    [
        (
            {"image": torch.zeros(3, 20, 24), "label": 1},
            "sample 17: `image` is float32[3, 20, 24]; the others are float32[3, 16, 16]",
        ),
        ({"image": torch.zeros(3, 16, 16)}, "sample 17: `label` is missing; the others are int"),
        (
            {"image": None, "label": 1},
            "sample 17: `image` is None; the others are float32[3, 16, 16]",
        ),
        (None, "sample 17: it is None; the others are dict"),
        ({**image(0), "label": "cat"}, "sample 17: `label` is str; the others are int"),
    ],
)
def test_collate_failures_name_the_key_and_the_sample(odd, message, workers):
    data = Rows(41, lambda i: odd if i == 17 else image(i))
    trace = trace_loader(DataLoader(data, 4, num_workers=workers))
    assert [(f.severity, f.code, f.message) for f in trace.findings] == [
        ("error", "collate", message)
    ]
    assert trace.findings[0].file == __file__
    assert trace.spec["image"].shape[0].bounds == (1, 4)


def test_mixed_dtypes_are_named_although_torch_promotes_them():
    data = Rows(20, lambda i: {"x": torch.zeros(2, dtype=torch.double if i == 5 else torch.float)})
    (finding,) = trace_loader(DataLoader(data, 4)).findings
    assert finding.severity == "warning"
    assert finding.message == "sample 5: `x` is float64[2]; the others are float32[2]"


def test_a_collator_s_own_bug_is_not_put_down_to_the_samples():
    def collate(rows):
        return 1 / 0  # here

    (finding,) = trace_loader(DataLoader(Rows(10**6, torch.zeros), 4, collate_fn=collate)).findings
    assert finding.message == "the collate function raised ZeroDivisionError: division by zero"
    assert finding.line == marked_line(collate)


@pytest.mark.parametrize("workers", [0, 1])
def test_a_dataset_s_error_is_a_finding_on_its_line(workers):
    def make(i):
        return {}["path"] if i == 9 else i  # here

    (finding,) = trace_loader(DataLoader(Rows(20, make), 4, num_workers=workers)).findings
    assert (finding.code, finding.message) == ("exception", "KeyError: 'path'")
    assert finding.line == marked_line(make) and "in batch 2" in finding.notes


@pytest.mark.parametrize(
    ("sample", "warns"),
    [
        ({"ids": [1, 2, 3]}, True),
        ({"tags": ["a", "b", "c", "d"]}, True),
        (([0.5, 0.25], 1), True),
        ({"boxes": [[1, 2], [3, 4]]}, True),
        (list(range(8)), True),
        ({"views": [torch.zeros(2), torch.zeros(2)]}, False),
        ({"size": (32, 48)}, False),
        ([0.5, 1], False),
    ],
)
def test_transposed_lists(sample, warns):
    codes = [f.code for f in trace_loader(DataLoader([sample] * 8, 4)).findings]
    assert codes == ["transposed-list"] * warns


def test_token_width():
    ids = np.random.default_rng(0).integers(1, 5000, (40, 32), dtype=np.uint32)
    for read_as, codes in ((np.uint32, []), (np.uint16, ["token-width"])):
        loader = DataLoader(ids.view(read_as).astype(np.int64), 4)
        assert [f.code for f in trace_loader(loader).findings] == codes


@pytest.mark.parametrize("bad", [3, None, "train", {"x": np.zeros(2)}, padded])
def test_what_is_no_loader_is_refused(bad):
    with pytest.raises(ShapeSpecError, match="iterable of batches"):
        trace_loader(bad)
