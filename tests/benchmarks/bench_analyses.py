"""What the checks of axes and the accounts add to a dry run, in CPU time of all its processes.

`JOBS` names scripts as for the topic `jobs`. Their targets don't count here.
"""

import resource
import time
from functools import cache, partial
from pathlib import Path
from tempfile import TemporaryDirectory

from torch.utils.data import DistributedSampler

from tests.benchmarks.bench_jobs import ROOT, named_jobs, python
from tests.benchmarks.harness import Comparison

AXES = "future_leak", "mixed_samples", "scrambled_axes"
ACCOUNTS = (
    *("sample_account", "held_out", "input_scale", "same_draws", "resumes", "functional_resumes"),
    *("loads", "scoring", "schedule_fit", "merged_values", "end_token"),
)
SAMPLES, RANKS = 10_000_000, 8
WITHOUT = """
from importlib import import_module
from shapespec.cli.main import main
from shapespec.run.loaders.account.orders import Order
for name in {names!r}:
    import_module("shapespec.analyses." + name).listen = lambda session: None
if "sample_account" in {names!r}:
    Order.add = lambda order, indices: order.drop()
raise SystemExit(main())
"""
EPOCH = f"""
import torch
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset
torch.distributed.init_process_group("nccl")
torch.cuda.set_device(torch.distributed.get_rank())
rows = TensorDataset(torch.zeros(1, 4).expand({SAMPLES}, 4))
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4).cuda())
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for (x,) in DataLoader(rows, 64, sampler=DistributedSampler(rows)):
    model(x.cuda()).sum().backward()
    optimizer.step()
    optimizer.zero_grad()
"""


def seconds(script, without, *flags):
    def spent():
        usage = resource.getrusage(resource.RUSAGE_CHILDREN)
        return usage.ru_utime + usage.ru_stime

    before = spent()
    python(ROOT, "-c", WITHOUT.format(names=without), "run", script, *flags, folder=script.parent)
    return spent() - before


@cache
def added_by_accounts():
    with TemporaryDirectory() as folder:
        script = Path(folder, "epoch.py")
        script.write_text(EPOCH)
        run = partial(seconds, script)
        rounds = [[run(off, f"--ranks={RANKS}") for off in ((), ACCOUNTS)] for _ in range(3)]
    with_them, without = map(min, zip(*rounds, strict=True))
    return max(with_them - without, 1e-3)


def building_orders():
    start = time.process_time()
    for rank in range(RANKS):
        list(DistributedSampler(range(SAMPLES), RANKS, rank))
    return time.process_time() - start


def comparisons():
    work = f"What the accounts add to an epoch of {SAMPLES:,} samples on {RANKS} ranks"
    peer = "building the samplers' orders"
    yield Comparison(work, peer, added_by_accounts, building_orders, 0.5, 2, "s")
    for script, _ in named_jobs()[:1]:
        for what, names, added in ("checks of axes", AXES, 0.1), ("accounts", ACCOUNTS, 0.15):
            sides = (partial(seconds, script, off) for off in ((), names))
            work = f"{script.parent.name}'s {script.name}"
            yield Comparison(work, f"the same without the {what}", *sides, 1 / (1 + added), 4, "s")
