"""Which batches the loop of a dry run gets."""

import itertools
import multiprocessing

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, RandomSampler, TensorDataset

from shapespec import dry_run
from shapespec.run.kernel.session import Session
from shapespec.run.loaders import watch
from shapespec.run.loaders.selection import rank_count
from tests.run.loaders.data import Learner, Rows, SizedStream, Stream, marked_line

pytestmark = pytest.mark.usefixtures("too_long_to_run_whole")


@pytest.fixture(autouse=True)
def only_own_children(monkeypatch):
    """Another test's loader may be waiting for the collector, with its workers."""
    children = multiprocessing.active_children
    earlier = set(children())
    monkeypatch.setattr(multiprocessing, "active_children", lambda: set(children()) - earlier)


def numbered(length, size=4, **options):
    return DataLoader(Rows(length, lambda i: torch.tensor([float(i)])), size, **options)


def number(batch, size=4):
    return int(batch[0, 0]) // size


@pytest.mark.parametrize("shuffle", [False, True])
def test_a_last_batch_of_one_in_a_million(shuffle):
    def job():
        data = TensorDataset(torch.zeros(1_000_001, 2))
        model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2))
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for (x,) in DataLoader(data, 8, shuffle):
            model(x).sum().backward()  # here
            optimizer.step()
            optimizer.zero_grad()

    report = dry_run(job)
    assert [(f.severity, f.line) for f in report.findings] == [("error", marked_line(job))]


@pytest.mark.parametrize("workers", [0, 2])
def test_first_batches_then_the_last_then_evaluation(workers):
    seen, evaluated = [], []

    def job():
        learner = Learner()
        train_loader, val_loader = numbered(4001, num_workers=workers), numbered(2000)
        for batch in train_loader:
            seen.append(number(batch))
            learner.step()
        evaluated.extend(map(number, val_loader))

    report = dry_run(job, steps=6)
    assert (seen, evaluated) == ([0, 1, 2, 3, 1000], [0, 1, 2, 3, 499])
    train, val = report.loaders
    assert (train["name"], val["name"], report.findings) == ("train_loader", "val_loader", [])
    assert train["spec"] == {"batch": "float32[B, 1]"}
    assert train["coverage"]["length"] == 1001 and train["coverage"]["last_batch"] == "read"
    assert "train_loader: read" in report.to_text(verbose=True)
    assert not multiprocessing.active_children()


@pytest.mark.parametrize(("full", "length"), [(False, 100), (True, 3000)])
def test_new_specs_and_the_widest_ranges_reach_the_loop(full, length):
    seen = []

    def make(i):
        return torch.tensor([i] * (3 if i == 77 else 2) if i != 55 else [-1, 10**6])

    def job():
        learner = Learner()
        for batch in DataLoader(Rows(length, make), 1):
            seen.append(int(batch[0, 0]))
            learner.step()

    assert dry_run(job, steps=3, full=full).findings == []
    assert seen == [0, 1, -1, 77, length - 1]


def test_a_finding_names_the_true_batch():
    def job():
        embed = nn.Embedding(10, 2).cuda()
        train_loader = DataLoader(Rows(400, lambda i: {"ids": torch.tensor([10 * (i == 313)])}), 4)
        for batch in train_loader:
            embed(batch["ids"].cuda())

    (finding,) = dry_run(job).findings
    assert finding.code == "index-range" and "batch 78 of train_loader" in str(finding)


def forever(learner):
    loader = numbered(12)
    while True:
        for _ in loader:
            learner.step()


def rebuilt(learner):
    for epoch in itertools.count():
        for _ in numbered(8 + 4 * epoch):
            learner.step()


def long_epochs(learner):
    loader = numbered(4000)
    for _ in range(100):
        for _ in loader:
            learner.step()
        for _ in numbered(12):
            pass


def one_batch(learner):
    batches = iter(numbered(4000))
    next(batches)
    while True:
        learner.step()


def cycled(learner):
    for _ in itertools.cycle(numbered(28)):
        learner.step()


def endless_stream(learner):
    for _ in DataLoader(Stream(make=lambda i: i), 4):
        learner.step()


def bare_next(learner):
    batches = iter(numbered(4000))
    for _ in range(1000):
        next(batches)
        learner.step()


def endless_sampler(learner):
    data = Rows(100)
    sampler = RandomSampler(data, replacement=True, num_samples=int(1e10))
    loader = DataLoader(data, 48, sampler=sampler, num_workers=2)
    batches = iter(loader)
    while True:
        try:
            batch = next(batches)
        except StopIteration:
            batches = iter(loader)
            batch = next(batches)
        assert len(batch["x"]) == 48
        learner.step()


LOOPS = [forever, rebuilt, long_epochs, one_batch, cycled, endless_stream, bare_next]


@pytest.mark.parametrize("steps", [3, 7, 20])
@pytest.mark.parametrize("loop", [*LOOPS, endless_sampler])
def test_long_loops_stop_at_exactly_the_budget(loop, steps):
    learners = []
    report = dry_run(lambda: learners.append(Learner()) or loop(learners[0]), steps=steps)
    assert (report.findings, learners[0].steps) == ([], steps)
    assert not multiprocessing.active_children()


def test_a_few_epochs_leave_room_for_the_code_after_them():
    done = []

    def job():
        learner, loader = Learner(), numbered(4001, num_workers=1, persistent_workers=True)
        for _ in range(3):
            for batch in loader:
                learner.step()
                rows = len(batch)
            done.append(rows)

    assert dry_run(job).findings == [] and done == [1, 1, 1]


def test_accumulation_reaches_two_optimizer_steps():
    learners = []

    def job():
        learners.append(learner := Learner())
        for i, _ in enumerate(numbered(40_000)):
            learner.backward()
            if (i + 1) % 32 == 0:
                learner.step()

    assert dry_run(job, late=False).findings == [] and learners[0].steps == 2


@pytest.mark.parametrize(
    ("data", "count"), [(Stream(73), 19), (Stream(401), 15), (SizedStream(10**7 + 1), 15)]
)
def test_streams_reach_their_last_batch_and_short_ones_stay_whole(data, count):
    rows = []
    dry_run(lambda: rows.extend(len(batch["x"]) for batch in DataLoader(data, 4)))
    assert (len(rows), rows[-1]) == (count, 1)


def test_a_bare_next_gets_as_many_batches_as_it_counts_on():
    rows = []

    def job():
        loader = numbered(401)
        batches = iter(loader)
        assert len(batches) == 101
        for _ in range(len(loader)):
            rows.append(len(next(batches)))
        assert next(batches, None) is None

    assert dry_run(job).findings == []
    assert len(rows) == 101 and 1 in rows[:20]


def breaks_early(loader, use):
    limit = 50
    for i, batch in enumerate(loader):
        if i >= limit:
            break
        use(batch)


def takes_a_slice(loader, use):
    for batch in itertools.islice(loader, 50):
        use(batch)


def takes_some(loader, use):
    batches = iter(loader)
    for _ in range(50):
        use(next(batches))


@pytest.mark.parametrize("loop", [breaks_early, takes_a_slice, takes_some])
def test_a_loop_never_gets_a_batch_that_it_would_not_reach(loop):
    seen = []
    assert dry_run(lambda: loop(numbered(4001), lambda b: seen.append(number(b)))).findings == []
    assert max(seen) < 50


def test_a_loop_around_a_whole_pass_is_no_limit():
    ends = []

    def job():
        for _ in range(2):
            ends.append(len(list(numbered(4001))[-1]))

    assert dry_run(job).findings == [] and ends == [1, 1]


@pytest.mark.parametrize(("other", "last"), [(4001, (1, 1)), (9000, (1, 4)), (70, (4, 2))])
def test_zipped_loaders_stay_in_step(other, last):
    pairs = []

    def job():
        learner = Learner()
        for a, b in zip(numbered(4001), DataLoader(range(other), 4), strict=False):
            assert number(a) == b[0] // 4
            pairs.append((len(a), len(b)))
            learner.step()

    assert dry_run(job).findings == [] and pairs[-1] == last


def test_leaving_a_loop_ends_its_workers():
    def job():
        for _ in numbered(400, num_workers=1):
            break
        assert not multiprocessing.active_children()

    assert dry_run(job).findings == []


def test_a_cyclic_batch_is_no_fault():
    graph = {}
    graph["self"] = graph
    assert dry_run(lambda: list(DataLoader(range(4), collate_fn=lambda _: graph))).findings == []


def test_a_loop_that_skips_bad_batches_goes_on():
    seen = []

    def job():
        batches = iter(DataLoader(Rows(400, lambda i: 1 // (i != 200)), 4))
        while True:
            try:
                seen.append(next(batches))
            except ZeroDivisionError:
                seen.append(None)
            except StopIteration:
                break

    assert dry_run(job).findings == []
    assert sum(batch is None for batch in seen) == 1 and seen[-1] is not None


def test_a_loader_inside_a_dataset_is_left_whole():
    class Unbatched(Stream):
        def __iter__(self):
            for batch in numbered(400):
                yield from batch

    report = dry_run(lambda: list(DataLoader(Unbatched(), 50)))
    assert [loader["coverage"]["length"] for loader in report.loaders] == [8]


def test_everything_is_restored():
    before = DataLoader.__iter__, DataLoader.__init__, torch.optim.Optimizer.__init__
    loader = numbered(400)
    dry_run(lambda: [1 / 0 for _ in loader])
    assert before == (DataLoader.__iter__, DataLoader.__init__, torch.optim.Optimizer.__init__)
    assert len(list(loader)) == 100


def given_to_a_rank(loader):
    session = Session(world_size=2)
    with session.patches:
        watch.install(session)
        return [len(batch) for batch in loader]


@pytest.mark.parametrize("length", [3, 19, 21, 50, 100, 125, 400])
def test_a_rank_s_count_depends_only_on_the_length(length):
    def ragged(rows):
        return torch.zeros(len(rows), 1 + rows[0] % 29)

    counts = {
        len(given_to_a_rank(loader))
        for loader in (
            numbered(4 * length),
            DataLoader(range(4 * length - 1), 4, collate_fn=ragged),
            DataLoader(Stream(4 * length, int), 4),
        )
    }
    assert counts == {len(given_to_a_rank(numbered(4 * length + 1))) - 1}
    assert given_to_a_rank(numbered(4 * length + 1))[-1] == 1


def test_neighbouring_lengths_never_give_ranks_the_same_count():
    counts = [rank_count(length, 20) for length in range(500)]
    assert max(counts) == 20 and all(a != b for a, b in itertools.pairwise(counts))


def test_a_large_shuffle_has_the_samplers_own_order():
    def ends():
        torch.manual_seed(0)
        first, *_, last = DataLoader(range(100_003), batch_size=1000, shuffle=True)
        return first.tolist(), last.tolist()

    seen = []
    dry_run(lambda: seen.append(ends()))
    assert seen == [ends()]
