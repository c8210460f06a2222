"""Errors behind other errors, and errors in threads."""

import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

from shapespec import dry_run
from tests.run.torch.helpers import clean, computed, only_finding, source_of


def causes(finding):
    return [note for note in finding.notes if note.startswith("caused by")]


def test_a_finding_names_each_cause_and_its_line():
    def read():
        try:
            return {}["size"]
        except KeyError as error:
            raise ValueError("no size") from error

    def job():
        try:
            read()
        except ValueError as error:
            raise RuntimeError("no dataset") from error

    finding, first = only_finding(job), read.__code__.co_firstlineno
    middle, root = causes(finding)
    assert finding.message == "RuntimeError: no dataset"
    assert middle.startswith("caused by ValueError: no size (")
    assert middle.endswith(f".py:{first + 4})")
    assert root.startswith("caused by KeyError: 'size' (") and root.endswith(f".py:{first + 2})")


def test_a_cause_that_the_job_hides_stays_hidden():
    def job():
        try:
            int("x")
        except ValueError:
            raise RuntimeError("no number") from None

    assert causes(only_finding(job)) == []


def in_a_thread(work, *args):
    thread = threading.Thread(target=work, args=args)
    thread.start()
    thread.join()


def train(steps):
    optimizer = torch.optim.SGD((model := nn.Linear(2, 2)).parameters())
    for _ in range(steps):
        optimizer.zero_grad()
        model(torch.ones(2)).sum().backward()
        optimizer.step()


def test_an_error_in_a_side_thread_is_a_warning_where_the_thread_was_started():
    report = dry_run(lambda: (in_a_thread(int, "x"), train(3)))
    (finding,) = report.findings
    assert report.status == "ok" and "ran to the end; traced 3 optimizer steps" in report.summary
    assert finding.severity == "warning" and "thread.start()" in source_of(finding)


def test_an_exit_in_a_thread_ends_only_that():
    clean(lambda: (in_a_thread(sys.exit, 3), train(1)))


def through_a_future():
    with ThreadPoolExecutor() as pool:
        pool.submit(int, "x").result()


@pytest.mark.parametrize("job", [through_a_future, lambda: in_a_thread(lambda: train(2) + 1)])
def test_an_error_that_is_taken_up_or_ends_the_training_fails_the_job(job):
    assert dry_run(job).status == "failed"


WRITES = {
    "mask": lambda labels, mask: labels.__setitem__(mask, 0),
    "ignored": lambda labels, mask: labels.__setitem__(mask, -100),
    "places": lambda labels, mask: labels.index_fill_(0, mask.long().argmax()[None], 0),
    "scatter": lambda labels, mask: labels.scatter_(0, mask.long(), 0),
}


@pytest.mark.parametrize("name", WRITES)
def test_a_label_outside_the_classes_is_found_after_a_write(name):
    def job(mends):
        labels = torch.tensor([1, 2, 3]).cuda()[computed(64, 3).argmax(1)]
        WRITES[name](labels, computed(64) > 0)
        if mends:
            labels[labels == 3] = 0
        nn.functional.cross_entropy(computed(64, 3), labels)

    assert only_finding(lambda: job(False)).message == "target 3 is outside the loss's 3 classes"
    clean(lambda: job(True))
