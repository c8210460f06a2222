"""Jobs that are written as text, and findings on their marked lines."""

import linecache
import os
import re
import runpy
import subprocess
import sys
import textwrap
from functools import partial

import pytest

from shapespec import dry_run
from shapespec.run.torch.private import import_lazy_modules


def job_of(text, folder):
    path = folder / "job.py"
    path.write_text(text)
    return partial(runpy.run_path, str(path))


def marked_finding(report, code, mark="# here"):
    assert [finding.code for finding in report.findings] == [code], str(report)
    (finding,) = report.findings
    assert mark in linecache.getline(finding.file, finding.line), str(report)
    return finding


# A small classifier that really learns. A test replaces some of its parts.
TRAINING = """
import copy, random
import numpy as np, torch, torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
torch.manual_seed(0)
device = "cuda" if torch.cuda.is_available() else "cpu"
features = torch.randn(64, 6)
data = TensorDataset(features, features[:, :3].argmax(1))
loader = DataLoader(data, 16, shuffle=True)
held_out = DataLoader(TensorDataset(features[:48] + 5, data.tensors[1][:48]), 16)
{model}
model.to(device)
{optimizer}
{before}
start, seen = copy.deepcopy(model.state_dict()), []
def moved(name):
    return not torch.equal(start[name], model.state_dict()[name])
for epoch in range({epochs}):
{each_epoch}
    for number, (x, y) in enumerate(loader):  # loop
        x, y = x.to(device), y.to(device)
{forward}
{update}
{after_epoch}
"""
PARTS = {
    "model": "model = nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 8), nn.Linear(8, 3))",
    "optimizer": "optimizer = torch.optim.SGD(model.parameters(), 0.1)  # optimizer",
    "before": "",
    "epochs": "3",
    "each_epoch": "",
    "forward": "loss = F.cross_entropy(model(x), y)  # forward",
    "update": "optimizer.zero_grad()\nloss.backward()\noptimizer.step()  # step",
    "after_epoch": "",
}
INDENTS = {"each_epoch": 4, "after_epoch": 4, "forward": 8, "update": 8}


def training(folder, **parts):
    import_lazy_modules()  # once, and not in each rank
    texts = {
        k: textwrap.indent(text, " " * INDENTS.get(k, 0)) for k, text in (PARTS | parts).items()
    }
    return job_of(TRAINING.format(**texts), folder)


def assert_found(folder, code, harm, mark="# here", **parts):
    """The dry run warns on the marked line, and `harm` holds after a real run."""
    job = training(folder, **parts)
    finding = marked_finding(dry_run(job), code, mark)
    assert eval(harm, job()), harm
    return finding


def assert_quiet(folder, ranks=1, **parts):
    report = dry_run(training(folder, **parts), ranks=ranks)
    assert report.findings == [] and report.details["steps"] > 2, str(report)


def cases(**named):
    return pytest.mark.parametrize("parts", named.values(), ids=named)


RANKS = {
    "model": "import torch.distributed as dist\n"
    "dist.init_process_group('nccl' if device == 'cuda' else 'gloo')\n"
    "rank = dist.get_rank()\n"
    "device == 'cuda' and torch.cuda.set_device(rank)\n"
    "sampler = torch.utils.data.DistributedSampler(data, shuffle=False)\n"
    "loader = DataLoader(data, 8, sampler=sampler)\n" + PARTS["model"],
    "epochs": "2",
}
DDP = "model = nn.parallel.DistributedDataParallel(model)"
_REAL_RANKS = """
import os, runpy, sys, torch, torch._dynamo, torch.distributed as dist
rank = int(not os.fork())
start = dist.init_process_group
for number, (path, expression) in enumerate(zip(sys.argv[1::2], sys.argv[2::2])):
    meeting = dict(init_method=f"file://{path}.store", rank=rank, world_size=2)
    dist.init_process_group = lambda backend: start(backend, **meeting)
    values = [None, None]
    names = runpy.run_path(path)
    dist.all_gather_object(values, eval(expression, names).tolist())
    dist.destroy_process_group()
    if not rank:
        print("equal" if values[0] == values[1] else "different", flush=True)
os._exit(0)
"""


def on_real_ranks(jobs, expression):
    """For each job, whether a tensor is "equal" or "different" on two real CPU ranks at its end."""
    arguments = [text for job in jobs for text in (job.args[0], expression)]
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo"}
    command = [sys.executable, "-c", _REAL_RANKS, *arguments]
    done = subprocess.run(command, capture_output=True, text=True, env=environment, timeout=300)
    assert done.returncode == 0, done.stderr
    return re.findall("equal|different", done.stdout)  # gloo prints there too
