"""The data warnings of a dry run, each beside what must stay quiet."""

import importlib

import pytest
import torch
from torch.utils.data import DataLoader

from shapespec import dry_run
from tests.run.loaders.data import Learner, Rows, Stream, marked_line


def codes(job):
    return [finding.code for finding in dry_run(job).findings]


@pytest.mark.parametrize(
    ("name", "code"),
    [
        ("list_field_transposed_by_collate", "transposed-list"),
        ("memmap_read_with_wrong_dtype", "token-width"),
        ("empty_batch_after_filtering", "collate"),
        ("none_caption_in_batch", "collate"),
        ("ragged_images_default_collate", "collate"),
    ],
)
def test_fault_cases(name, code):
    case = importlib.import_module(f"tests.cases.{name}")
    assert (codes(case.faulty), codes(case.fixed)) == ([code], [])


def test_a_list_that_the_loop_turns_back_is_fine():
    def job():
        for batch in DataLoader([{"word_ids": [1, 2, 3]}] * 8, 4):
            torch.stack(batch["word_ids"], dim=1)

    assert codes(job) == []


def test_empty_epoch():
    def job():
        for _ in DataLoader(Rows(3), 4, drop_last=True):  # here
            pass

    (finding,) = dry_run(job).findings
    assert (finding.code, finding.line) == ("empty-epoch", marked_line(job))
    assert "drop_last" in finding.help


def reuses_a_loader_s_iterator():
    batches = iter(DataLoader(Rows(400), 4))
    epoch = 0
    while epoch < 2:
        epoch += 1
        for _ in batches:  # here
            pass


def reuses_a_dataset_s_generator():
    class Once(Stream):
        def __iter__(self):
            return rows

    rows = (n for n in range(12))
    loader = DataLoader(Once(), 4)
    for _ in range(2):
        for _ in loader:  # here
            pass


def reuses_a_generator():
    learner, batches = Learner(), (n for n in range(3))
    for _epoch in range(3):
        for _ in batches:  # here
            learner.step()


def reuses_a_generator_without_training():
    batches = (batch["x"] for batch in DataLoader(Rows(12), 4))
    for _epoch in range(2):
        for _ in batches:  # here
            pass


def reuses_a_map_in_a_helper():
    def one_epoch(batches):
        for _ in enumerate(batches):  # here
            learner.step()

    learner, prepared = Learner(), map(dict, DataLoader(Rows(12), 4))
    for _epoch in range(2):
        one_epoch(prepared)


@pytest.mark.parametrize(
    "job",
    [
        reuses_a_loader_s_iterator,
        reuses_a_dataset_s_generator,
        reuses_a_generator,
        reuses_a_generator_without_training,
        reuses_a_map_in_a_helper,
    ],
)
def test_exhausted_iterators(job):
    found = [(finding.code, finding.line) for finding in dry_run(job).findings]
    assert found == [("exhausted-iterator", marked_line(job))]


def renews_its_generator():
    learner = Learner()
    for _epoch in range(3):
        batches = (n for n in range(3))
        for _ in batches:
            learner.step()


def has_one_epoch():
    learner, batches = Learner(), iter(range(3))
    for _epoch in range(1):
        for _ in batches:
            learner.step()


def warms_up_once():
    learner, batches = Learner(), iter(range(3))
    for epoch in range(3):
        if epoch == 0:
            for _ in batches:
                learner.step()


def reads_in_stretches():
    learner, batches = Learner(), iter(DataLoader(Rows(12), 4))
    for _epoch in range(4):
        for i, _ in enumerate(batches):
            learner.step()
            if i == 1:
                break


@pytest.mark.parametrize(
    "job", [renews_its_generator, has_one_epoch, warms_up_once, reads_in_stretches]
)
def test_iterators_that_are_used_as_meant(job):
    assert codes(job) == []


def sample(size=8, dtype=torch.float32, **fields):
    return {"image": torch.ones(3, size, size, dtype=dtype), **fields}


@pytest.mark.parametrize(
    ("train", "val", "message"),
    [
        (sample(), sample(dtype=torch.uint8), "in training and uint8[2, 3, 8, 8] in evaluation"),
        (sample(), sample(size=9), "float32[2, 3, 9, 9] in evaluation"),
        (sample(label=1), sample(labels=1), "`label` where evaluation has `labels`"),
        (sample(attention_mask=1), sample(), "only training has `attention_mask`"),
        (sample(label=1), sample(index=1), None),
        (sample(label=torch.zeros(5)), sample(label=1), None),
        ({"ids": torch.ones(8).long()}, {"ids": torch.ones(16).long()}, None),
    ],
)
def test_loader_mismatch(train, val, message):
    def job():
        learner = Learner()
        train_loader, val_loader = DataLoader([train] * 8, 4), DataLoader([val] * 5, 2)
        for _ in train_loader:
            learner.step()
        for _ in val_loader:
            pass

    findings = dry_run(job).findings
    assert [finding.code for finding in findings] == ["loader-mismatch"] * bool(message)
    assert all(message in finding.message for finding in findings)


@pytest.mark.parametrize(("epochs", "persistent", "warns"), [(1, 1, 1), (1, 0, 0), (2, 1, 0)])
def test_workers_rebuilt(epochs, persistent, warns):
    def job():
        for _ in range(2):
            loader = DataLoader(Rows(4), 2, num_workers=1, persistent_workers=persistent)  # here
            for _ in range(epochs):
                list(loader)

    found = [(finding.code, finding.line) for finding in dry_run(job).findings]
    assert found == [("workers-rebuilt", marked_line(job))] * warns
