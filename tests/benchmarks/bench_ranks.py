"""The CPU time and the memory of all processes of a job of many ranks. It needs Linux."""

import os
import re
import subprocess
import sys
import time
from functools import cache, partial
from pathlib import Path

from shapespec.run.kernel import processes
from tests.benchmarks.bench_jobs import ROOT, released
from tests.benchmarks.harness import Comparison

JOB = Path(__file__).with_name("scale_ddp.py")


def memory_below(pid):
    """A page that processes share counts once."""
    texts = (processes.proc_file(each, "smaps_rollup") for each in (pid, *processes.below([pid])))
    return sum(int(size) for text in texts for size in re.findall(rb"^Pss: +(\d+)", text, re.M))


@cache
def costs(source, ranks):
    command = [sys.executable, "-m", "shapespec", "run", JOB.name, "--ranks", str(ranks)]
    environment = os.environ | {"PYTHONPATH": str(source)}
    job = subprocess.Popen(command, cwd=JOB.parent, env=environment, stdout=subprocess.DEVNULL)
    peak = 0
    while not (ending := os.wait4(job.pid, os.WNOHANG))[0]:
        peak = max(peak, memory_below(job.pid))
        time.sleep(0.25)
    job.returncode, usage = ending[1:]
    assert job.returncode == 0
    return {"s": usage.ru_utime + usage.ru_stime, "KiB": peak}


def cost(unit, source, ranks):
    return costs(source, ranks)[unit]


def comparisons():
    with released() as old:
        for unit, what, target in (("s", "CPU time", 4), ("KiB", "memory", 2)):
            sixteen, large = partial(cost, unit, ROOT, 16), partial(cost, unit, ROOT, 1024)
            before = partial(cost, unit, old, 16)
            yield Comparison(f"16 ranks, {what}", "0.2.0", sixteen, before, target, 1, unit)
            yield Comparison(f"1,024 ranks, {what}", "16 ranks", large, sixteen, 1 / 1.5, 1, unit)
