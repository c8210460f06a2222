from shapespec import dry_run
from tests.analyses.scripts import (
    DDP,
    PARTS,
    RANKS,
    assert_found,
    assert_quiet,
    cases,
    job_of,
    marked_finding,
    on_real_ranks,
    training,
)

KEEP = PARTS["forward"] + "\nseen.append(x)"
STREAM = """
class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        worker = torch.utils.data.get_worker_info()
        return (data[i] for i in {})
loader = DataLoader(Stream(), 16, num_workers=2)
"""
NOISY = """
class Noisy(torch.utils.data.Dataset):
    def __init__(self):
        self.rng = np.random.default_rng(0)
    def __len__(self):
        return 64
    def __getitem__(self, i):
        return torch.tensor({}).float(), i % 3
loader = DataLoader(Noisy(), 8, {})
"""
ONCE = {"epochs": "1", "forward": KEEP}


def test_workers_read_the_same_samples(tmp_path):
    before = STREAM.format("range(64)")
    assert_found(
        tmp_path, "same-samples", "seen[0].equal(seen[1])", "# loop", before=before, **ONCE
    )


@cases(
    own_generator={"before": NOISY.format("self.rng.random(6)", "num_workers=2")},
    one_seed={
        "before": NOISY.format(
            "np.random.rand(6)", "num_workers=2, worker_init_fn=lambda _: np.random.seed(0)"
        )
    },
)
def test_workers_draw_the_same(parts, tmp_path):
    assert_found(tmp_path, "same-augmentation", "seen[0].equal(seen[1])", "# loop", **ONCE, **parts)


@cases(
    split={"before": STREAM.format("range(worker.id, 64, 2)")},
    constant={"before": STREAM.format("[0] * 64")},
    seeded_by_torch={"before": NOISY.format("np.random.rand(6)", "num_workers=2")},
    seeded_by_sample={
        "before": NOISY.format("np.random.seed(i) or np.random.rand(6)", "num_workers=2")
    },
)
def test_workers_stay_quiet(parts, tmp_path):
    assert_quiet(tmp_path, **ONCE, **parts)


SPLIT = "sampler=torch.utils.data.DistributedSampler(range(64), shuffle=False)"
ON_RANKS = {
    "same-samples": [
        "loader = DataLoader(data, 16)",
        "loader = DataLoader(data, 16, shuffle=True)",
    ],
    "same-augmentation": [NOISY.format("(torch.rand(6) + i).tolist()", SPLIT)],
}


def test_ranks(tmp_path_factory):
    jobs = []
    for code, loaders in ON_RANKS.items():
        for loader in loaders:
            parts = RANKS | ONCE | {"before": f"{DDP}\n{loader}"}
            jobs.append(training(tmp_path_factory.mktemp("job"), **parts))
            marked_finding(dry_run(jobs[-1], ranks=2), code, "# loop")
    assert on_real_ranks(jobs, "(seen[0] % 1 * 1000).round()") == ["equal"] * 3


@cases(
    own_seeds={"before": f"{DDP}\ntorch.manual_seed(rank)\n{ON_RANKS['same-augmentation'][0]}"},
    split_in_the_loop={
        "before": DDP + "\nloader = DataLoader(data, 16)",
        "forward": "loss = F.cross_entropy(model(x[rank::2]), y[rank::2])",
    },
    split_by_features={
        "before": DDP + "\nloader = DataLoader(data, 16)",
        "forward": "loss = model(x.view(2, 8, 6)[rank]).mean()",
    },
)
def test_ranks_stay_quiet(parts, tmp_path):
    assert_quiet(tmp_path, ranks=2, **RANKS | parts)


BY_HAND = """
import torch, torch.distributed as dist
on_gpu = torch.cuda.is_available()
dist.init_process_group("nccl" if on_gpu else "gloo")
rank = dist.get_rank()
device = f"cuda:{{rank}}" if on_gpu else "cpu"
tokens = torch.arange(5000) * 7 % 50
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Embedding(50, 4).to(device))
optimizer = torch.optim.SGD(model.parameters(), 0.1)
torch.manual_seed({seed})
for step in range(8):
    x = {batch}
    model(x.to(device)).sum().backward()  # here
    optimizer.step(), optimizer.zero_grad()
"""
WINDOWS = "torch.stack([tokens[i : i + 16] for i in torch.randint(4000, (4,))])"


def by_hand(folder, seed, batch):
    return job_of(BY_HAND.format(seed=seed, batch=batch), folder)


def test_ranks_that_pick_their_batches_by_hand(tmp_path_factory):
    batches = WINDOWS, "tokens[16 * step :][:16]"
    jobs = [by_hand(tmp_path_factory.mktemp("job"), 0, batch) for batch in batches]
    for job in jobs:
        marked_finding(dry_run(job, ranks=2), "same-samples")
    assert on_real_ranks(jobs, "x") == ["equal"] * 2


@cases(
    own_seeds=("rank", WINDOWS),
    own_slices=(0, "tokens[16 * (2 * step + rank) :][:16]"),
    made_up_batches=(0, "torch.randint(50, (4, 17))[:, 1:]"),
    one_batch=(0, "tokens[:16]"),
)
def test_batches_by_hand_stay_quiet(parts, tmp_path):
    assert dry_run(by_hand(tmp_path, *parts), ranks=2).findings == []
