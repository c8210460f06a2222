"""`trace_loader` and the dry run against the real data libraries."""

import multiprocessing
import threading

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

from shapespec import dry_run, trace_loader


@pytest.fixture(scope="module")
def tokenizer():
    transformers = pytest.importorskip("transformers")
    from tokenizers import Tokenizer, models

    vocabulary = {word: n for n, word in enumerate(["[PAD]", "[MASK]", *map(str, range(48))])}
    inner = Tokenizer(models.WordLevel(vocabulary, unk_token="[PAD]"))
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=inner, pad_token="[PAD]", mask_token="[MASK]"
    )


@pytest.fixture(scope="module")
def texts():
    datasets = pytest.importorskip("datasets")
    rows = [list(range(2, 6 + i % 23)) for i in range(1001)]
    return datasets.Dataset.from_dict({"input_ids": rows})


def test_datasets_with_a_masked_lm_collator(tokenizer, texts):
    from transformers import DataCollatorForLanguageModeling

    def build():
        collator = DataCollatorForLanguageModeling(tokenizer, seed=3)
        return DataLoader(texts, 4, collate_fn=collator)

    loader = build()
    trace = trace_loader(loader)
    assert {str(spec) for spec in trace.spec.values()} == {"int64[B, T]"}
    assert trace.ranges['batch["labels"]'][0] == -100
    assert (trace.findings, trace.notes) == ([], [])
    assert torch.equal(next(iter(loader))["labels"], next(iter(build()))["labels"])


def test_datasets_streams_and_unpadded_rows(tokenizer, texts):
    from transformers import DataCollatorWithPadding, default_data_collator

    stream = texts.to_iterable_dataset().shuffle(seed=1, buffer_size=8)
    loader = DataLoader(stream, 8, collate_fn=DataCollatorWithPadding(tokenizer))
    first = next(iter(loader))["input_ids"]
    trace = trace_loader(loader)
    assert (trace.length, trace.notes) == (126, [])
    assert torch.equal(next(iter(loader))["input_ids"], first)
    failure = trace_loader(DataLoader(texts, 2, collate_fn=default_data_collator)).findings[0]
    assert failure.message == "sample 1: `input_ids` is a list of 5; the others are a list of 4"
    assert str(trace_loader(texts.with_format("numpy")).spec["input_ids"]) == "int64[B]"


def test_accelerate_s_loader():
    accelerate = pytest.importorskip("accelerate")
    plain = DataLoader(torch.arange(100_001), 4, shuffle=True)
    loader = accelerate.data_loader.prepare_data_loader(plain, use_seedable_sampler=True)
    twin = accelerate.data_loader.prepare_data_loader(plain, use_seedable_sampler=True)
    first = next(iter(twin))
    trace = trace_loader(loader)
    assert (str(trace.spec), trace.length, trace.variants[1].batch) == ("int64[B]", 25_001, 25_000)
    assert torch.equal(next(iter(loader)), first)
    accelerate.state.GradientState._reset_state()


@pytest.fixture
def grain():
    return pytest.importorskip("grain")


def grain_rows(grain, length):
    return grain.MapDataset.range(length).map(lambda i: {"x": np.full(3, i % 7, "int32")})


def grain_loader(grain, length):
    sampler = grain.samplers.IndexSampler(
        length, shard_options=grain.sharding.NoSharding(), num_epochs=1
    )
    source, steps = grain_rows(grain, length), [grain.transforms.Batch(4)]
    return grain.DataLoader(data_source=source, sampler=sampler, operations=steps)


GRAIN_LOADERS = [
    lambda grain: grain_rows(grain, 100_001).shuffle(0).batch(4),
    lambda grain: grain_rows(grain, 100_001).batch(4).to_iter_dataset(),
    lambda grain: grain_rows(grain, 201).to_iter_dataset().batch(4),
    lambda grain: grain_loader(grain, 201),
]


@pytest.mark.parametrize("build", GRAIN_LOADERS)
def test_grain(grain, build):
    trace = trace_loader(build(grain))
    assert (str(trace.spec["x"]), trace.last_batch, trace.notes) == ("int32[B, 3]", "read", [])


def test_an_endless_grain_iterator_is_rewound(grain):
    batches = iter(grain_rows(grain, 10).repeat().batch(4))
    next(batches)
    trace = trace_loader(batches, batches=20)
    assert (trace.length, trace.notes) == (None, [])
    assert next(batches)["x"][:, 0].tolist() == [4, 5, 6, 0]


@pytest.mark.parametrize("build", GRAIN_LOADERS)
@pytest.mark.usefixtures("too_long_to_run_whole")
def test_grain_in_a_dry_run(grain, build):
    rows, before = [], set(threading.enumerate())

    def job():
        train_data = build(grain)
        batches = iter(train_data)
        assert isinstance(batches, (grain.DatasetIterator, grain.DataLoaderIterator))
        for batch in batches:
            rows.append(len(batch["x"]))
        assert batches.get_state()

    report = dry_run(job, steps=6)
    assert (report.findings, report.loaders[0]["name"]) == ([], "train_data")
    assert len(rows) < 10 and rows[-1] == 1
    for thread in set(threading.enumerate()) - before:
        thread.join(2)
        assert not thread.is_alive()


@pytest.fixture(scope="module")
def token_folder(tmp_path_factory):
    pytest.importorskip("litdata")
    from litdata.streaming import Cache, TokensLoader

    folder = str(tmp_path_factory.mktemp("tokens"))
    cache = Cache(folder, chunk_size=8 * 100, item_loader=TokensLoader())
    for n in range(401):
        cache[n] = np.arange(n, n + 8, dtype=np.int32)
    cache.done()
    cache.merge()
    return folder


def streaming_loader(folder, workers):
    from litdata import StreamingDataLoader, StreamingDataset, TokensLoader

    data = StreamingDataset(folder, item_loader=TokensLoader(8), shuffle=True, drop_last=False)
    return StreamingDataLoader(data, batch_size=4, num_workers=workers)


@pytest.mark.parametrize("workers", [0, 2])
def test_litdata(token_folder, workers):
    real = [batch.tolist() for batch in streaming_loader(token_folder, workers)]
    loader = streaming_loader(token_folder, workers)
    trace = trace_loader(loader)
    assert {v.spec.shape[0] for v in trace.variants} == set(map(len, real)) == {4, 1}
    assert (trace.length, trace.findings, trace.notes) == (len(real), [], [])
    assert [batch.tolist() for batch in loader] == real


@pytest.mark.parametrize("workers", [0, 2])
def test_litdata_in_mid_epoch(token_folder, workers):
    real = [batch.tolist() for batch in streaming_loader(token_folder, workers)]
    loader = streaming_loader(token_folder, workers)
    batches = iter(loader)
    seen = [next(batches).tolist() for _ in range(30)]
    assert trace_loader(loader).notes == []
    assert seen + [batch.tolist() for batch in batches] == real


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.usefixtures("too_long_to_run_whole")
def test_litdata_in_a_dry_run(token_folder, workers):
    rows = []

    def job():
        train_loader = streaming_loader(token_folder, workers)
        for _ in range(2):
            rows.extend(len(batch) for batch in train_loader)

    report = dry_run(job, steps=6)
    assert report.findings == [] and 1 in rows and len(rows) < 20
    assert report.loaders[0]["spec"] == {"batch": "int32[B, 8]"}


def test_a_whole_run_of_litdata_leaves_no_worker(token_folder):
    def job():
        loader = streaming_loader(token_folder, 2)
        return [len(batch) for _ in range(2) for batch in loader]

    report = dry_run(job, steps=6)
    assert report.findings == [] and not multiprocessing.active_children()
