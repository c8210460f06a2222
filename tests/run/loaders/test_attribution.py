"""An error that shortening caused is settled or unconfirmed; any other stays the user's."""

import atexit
import multiprocessing
import re
import threading

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from shapespec import dry_run
from tests.run.loaders.data import Learner, Rows, marked_line

SAMPLES, BATCH = 1003, 8


def loader():
    return DataLoader(TensorDataset(torch.zeros(SAMPLES, 3), torch.zeros(SAMPLES).long()), BATCH)


def counts_samples():
    seen = 0
    for x, _ in loader():
        seen += len(x)
    assert seen == SAMPLES


def counts_batches():
    batches = loader()
    for i, _ in enumerate(batches):  # noqa: B007
        pass
    if i + 1 != len(batches):
        raise RuntimeError("the epoch was incomplete")


def counts_in_one_line():
    batches = loader()
    assert sum(1 for _ in batches) == len(batches)


def predict():
    outputs = []
    for x, _ in loader():
        outputs.append(nn.Linear(3, 2)(x).argmax(1))
    return torch.cat(outputs)


def compares_with_all_labels():
    return predict() == torch.zeros(SAMPLES)


def compares_in_numpy():
    return np.concatenate([y.numpy() for _, y in loader()]) - np.zeros(SAMPLES)


def reshapes_features():
    return torch.cat([x for x, _ in loader()]).view(SAMPLES, 3)


def puts_results_on_a_grid():
    scores = []
    for x, _ in loader():
        scores.append(x)
    return torch.cat(scores).view(17, 59, 3)


def puts_results_in_groups():
    scores = []
    for _, y in loader():
        scores.extend(y.tolist())
    return np.array(scores).reshape(-1, 59)


def checks_what_a_helper_returns():
    predictions = predict()
    assert len(predictions) > 900


def indexes_results():
    results = []
    for _, y in loader():
        results.extend(y.tolist())
    return results[500]


def sets_a_variable_rarely():
    learner = Learner()
    for step, _ in enumerate(loader(), 1):
        learner.step()
        if step % 100 == 0:
            best = step
    return best


def averages_rare_values():
    losses, step = [], 0
    for _ in loader():
        step += 1  # noqa: SIM113
        if step % 100 == 0:
            losses.append(1.0)
    return sum(losses) / len(losses)


def formats_a_rare_value():
    best = None
    for step, _ in enumerate(loader(), 1):
        if step % 100 == 0:
            best = 1.0
    return f"{best:.3f}"


def reads_a_rare_checkpoint():
    for step, _ in enumerate(loader(), 1):
        if step % 100 == 0:
            np.save("no-such-checkpoint.npy", step)
    np.load("no-such-checkpoint.npy")


def slices_by_the_batch_number():
    labels = np.zeros(SAMPLES)
    for i, (_, y) in enumerate(loader()):
        start = i * BATCH
        expected = labels[start : start + BATCH]
        np.equal(expected, y.numpy())


def skips_the_last_batch_by_number():
    batches = loader()
    for i, (x, _) in enumerate(batches):
        if i == len(batches) - 1:
            continue
        x.view(BATCH, 3)


def searches_gathered_features():
    features = torch.cat([x for x, _ in loader()])
    for x, _ in loader():
        (x @ features.T).topk(200)


def fills_by_the_batch_number():
    out = np.zeros((SAMPLES, 3))
    for i, (x, _) in enumerate(loader()): out[i * BATCH : (i + 1) * BATCH] = x.numpy()  # noqa: E701  # fmt: skip


def divides_by_class_counts():
    totals = [0] * 100
    for labels in DataLoader(torch.arange(800) // 8, BATCH):
        for label in labels.tolist():
            totals[label] += 1
    return [1 / total for total in totals]


def asks_a_list_for_more():
    batches = iter(list(loader()))
    for _ in range(100):
        next(batches)


@pytest.mark.parametrize(
    "job",
    [
        counts_samples,
        counts_batches,
        counts_in_one_line,
        compares_with_all_labels,
        compares_in_numpy,
        reshapes_features,
        puts_results_on_a_grid,
        puts_results_in_groups,
        checks_what_a_helper_returns,
        indexes_results,
        sets_a_variable_rarely,
        averages_rare_values,
        formats_a_rare_value,
        reads_a_rare_checkpoint,
        slices_by_the_batch_number,
        skips_the_last_batch_by_number,
        searches_gathered_features,
        fills_by_the_batch_number,
        divides_by_class_counts,
        asks_a_list_for_more,
    ],
)
def test_errors_of_our_making_are_settled_or_unconfirmed(job, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    report = dry_run(job, late=False)
    assert (report.status, [f.code for f in report.findings]) == ("ok", ["unconfirmed"])
    assert not report.coverage["complete"]
    steps = int(re.search(r"--steps (\d+) --no-late", report.findings[0].help)[1])
    assert dry_run(job, steps=steps, late=False).findings == []
    for path in tmp_path.iterdir():
        path.unlink()
    report = dry_run(job)
    assert report.findings == [] and report.coverage["complete"], report


def train():
    learner, losses = Learner(), []
    for step, _ in enumerate(loader()):
        learner.step()
        losses.append(step)
    return losses


def evaluation_has_a_wrong_shape():
    train()
    for x, _ in loader():
        nn.Linear(4, 2)(x)  # here


def evaluation_asserts():
    losses = train()
    for x, _ in loader():
        assert x.shape[1] == 4, losses  # here


def asserts_something_else():
    classes = 3
    for _ in loader():
        pass
    assert classes == 2  # here


def misspells_a_name():
    total = 0
    for _ in loader():
        total += 1  # noqa: SIM113
    return totl  # noqa: F821  # here


def misspells_a_key():
    history = {"loss": []}
    for _ in loader():
        history["loss"].append(0)
    return history["los"]  # here


def leaves_predictions_on_the_gpu():
    outputs = []
    for x, _ in loader():
        outputs.append(x.cuda())
    return torch.cat(outputs).numpy()  # here


def stacks_uneven_batches():
    outputs = []
    for x, _ in loader():
        outputs.append(x)
    return torch.stack(outputs)  # here


def last_batch_fails_beside_accumulation():
    learner, batches = Learner(), loader()
    for i, (x, _) in enumerate(batches):
        if (i + 1) % 4 == 0 or i + 1 == len(batches):
            learner.step()
        x.view(BATCH, 3)  # here


def last_batch_fails_an_assert():
    for i, (x, _) in enumerate(loader()):
        assert len(x) == BATCH, f"batch {i}"  # here


def reads_a_missing_file():
    train()
    open("no-such-file").close()  # here


def puts_results_in_groups_that_never_fit():
    scores = []
    for _, y in loader():
        scores.append(y)
    return torch.cat(scores).view(-1, 58)  # here


def divides_by_a_true_zero():
    losses, skipped = train(), 0
    return len(losses) / skipped  # here


@pytest.mark.parametrize(
    "job",
    [
        evaluation_has_a_wrong_shape,
        evaluation_asserts,
        asserts_something_else,
        misspells_a_name,
        misspells_a_key,
        leaves_predictions_on_the_gpu,
        stacks_uneven_batches,
        last_batch_fails_beside_accumulation,
        last_batch_fails_an_assert,
        reads_a_missing_file,
        divides_by_a_true_zero,
        puts_results_in_groups_that_never_fit,
    ],
)
def test_real_faults_stay_errors(job):
    report = dry_run(job)
    assert [(f.severity, f.line) for f in report.findings] == [("error", marked_line(job))]


@pytest.mark.parametrize("workers", [0, 1])
def test_a_late_collate_failure(workers):
    def job():
        data = Rows(400, lambda i: {"image": torch.zeros(3, 20 if i == 317 else 16)})
        for _ in DataLoader(data, 4, num_workers=workers, pin_memory=True):  # here
            pass

    (finding,) = dry_run(job).findings
    assert (finding.code, finding.line) == ("collate", marked_line(job))
    assert finding.message.startswith("sample 317: `image` is float32[3, 20]; the others are")


def test_a_worker_s_error_is_on_the_dataset_s_line():
    def make(i):
        return [0][i // 399]  # here

    (finding,) = dry_run(lambda: list(DataLoader(Rows(400, make), 4, num_workers=1))).findings
    assert (finding.code, finding.line) == ("exception", marked_line(make))
    assert finding.message == "IndexError: list index out of range"


def test_a_daemon_that_fails_after_the_job_adds_no_finding():
    go = threading.Event()
    daemon = []

    def orphan():
        go.wait()
        raise ConnectionResetError

    def wake():
        go.set()
        daemon.pop().join()

    def job():
        daemon.append(threading.Thread(target=orphan, daemon=True))
        daemon[0].start()
        atexit.register(wake)
        raise ValueError  # here

    assert [f.line for f in dry_run(job).findings] == [marked_line(job)]


def test_a_failed_job_s_workers_are_stopped_before_its_exit_hooks():
    alive = []

    def job():
        atexit.register(lambda: alive.append(len(multiprocessing.active_children())))
        batches = iter(DataLoader(Rows(400, float), 4, num_workers=1, pin_memory=True))
        job.cycle = [batches, next(batches)]
        raise ValueError

    before = len(multiprocessing.active_children())
    assert dry_run(job).status == "failed"
    assert alive and max(alive) <= before
