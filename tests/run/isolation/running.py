"""Running a function as `shapespec run` runs a script, but with torch already imported."""

import atexit
import functools
import os
import pickle
import subprocess
import sys
import tempfile
import textwrap
import time
from pathlib import Path

import pytest
import torch

from shapespec import dry_run
from shapespec.run.driver.dry_run import run_job
from shapespec.run.driver.launching.torchrun import default_world
from shapespec.run.driver.options import Job, RunOptions
from shapespec.run.isolation import linux
from shapespec.run.isolation.network.hosts import read_hosts
from shapespec.run.kernel import processes

LEVELS = ["overlay", "overlay without privileges", "landlock", "python"]
_ONLY_NEW_MOUNTS = ("unshare", 0x20000)


def make_a_model():
    return torch.nn.Linear(2, 2)


def supervised(fn, level="overlay", ranks=1, **options):
    """The report, and what `fn` returned."""
    require(level)
    return _supervised(fn, level, ranks, **options)


def _supervised(fn, level, ranks=1, **options):
    call = linux.call

    def unprivileged(*arguments):
        if arguments == _ONLY_NEW_MOUNTS:
            raise PermissionError
        return call(*arguments)

    with tempfile.TemporaryFile() as results, pytest.MonkeyPatch.context() as patch:

        def job():
            atexit._clear()  # pytest's own
            os.write(results.fileno(), pickle.dumps(fn()))

        patch.setenv("SHAPESPEC_GUARD", level.split()[0])
        if "without" in level:
            patch.setattr(linux, "call", unprivileged)
        options = RunOptions(**{"protect_files": True, "owns_process": True, **options})
        report = run_job(Job(job, default_world(ranks)), options)
        results.seek(0)
        return report, pickle.load(results) if results.peek(1) else None


@functools.cache
def _is_offered(level):
    """Asked of the machine, so that a guard that is broken can't skip its own tests."""
    if level == "python":
        return True
    if sys.platform != "linux":
        return False
    if level == "landlock":
        try:
            return linux.call("syscall", 444, None, 0, 1) >= 3
        except OSError:
            return False
    script = (
        "mkdir l u w m && mount -t overlay -o lowerdir=l,upperdir=u,workdir=w,userxattr overlay m"
        " && umount m && rm -r w"
    )
    with tempfile.TemporaryDirectory() as folder:
        command = f"unshare -Urm sh -c '{script}'"
        return not subprocess.run(command, shell=True, cwd=folder, capture_output=True).returncode


def require(level):
    if not _is_offered(level.split()[0]):
        pytest.skip(f"this machine offers no {level}")


def tree(folder="."):
    """Every entry below a folder: a link's target, a file's bytes, or a folder's entries."""
    seen = {}
    for name in os.listdir(folder):
        path = os.path.join(folder, name)
        if os.path.islink(path):
            seen[name] = f"-> {os.readlink(path)}"
        else:
            seen[name] = tree(path) if os.path.isdir(path) else Path(path).read_bytes()
    return seen


def names(paths):
    return [os.path.relpath(path) for path in paths]


def script(source, name="train.py"):
    Path(name).write_text(textwrap.dedent(source).lstrip("\n"))
    return name


def command(*words):
    return [sys.executable, "-m", "shapespec", "run", *words]


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)


def processes_in(folder):
    """Those whose environment names the folder, which a test sets as TMPDIR."""
    mark = f"TMPDIR={folder}".encode()
    return [pid for pid in processes.running() if mark in processes.proc_file(pid, "environ")]


def training(action, steps=1000):
    """A job that calls `action` at its first step and at its end."""

    def job():
        optimizer = torch.optim.SGD((model := make_a_model()).parameters())
        for step in range(steps):
            model(torch.ones(2)).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
            if step == 0:
                action()
        action()

    return job


def live_or_supervised(job, is_supervised, allow=()):
    if is_supervised:
        return supervised(lambda: job() and None, "overlay", allowed=read_hosts(allow))[0]
    return dry_run(job, allow_hosts=allow)
