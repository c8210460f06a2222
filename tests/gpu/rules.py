"""The cases of one rank in test_cuda_rules.py, and Triton's launches."""

import os
from functools import partial

import torch

from shapespec import dry_run
from tests.run.torch.test_cuda_rules import CASES
from tests.run.torch.test_triton import LAUNCHES
from tests.sides import error_of, in_processes


def real(job):
    os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"  # deterministic mode asks for it
    return error_of(lambda: (job(), torch.cuda.synchronize()))


def dry(job, gpu):
    report = dry_run(job, gpu=gpu)
    return report.status, [found.message[:160] for found in report.findings]


def compare(gpu):
    jobs = [job for job, *_, options in CASES if not options] + list(LAUNCHES)
    small = [job for job in jobs if "memory" not in job.__name__]
    errors = in_processes([partial(real, job) for job in small])
    verdicts = in_processes([partial(dry, job, gpu) for job in small])
    agreed = 0
    for job, error, verdict in zip(small, errors, verdicts, strict=True):
        if verdict[0] == ("failed" if error else "ok"):
            agreed += 1
        else:
            print(f"{job.__name__}\n  real: {error}\n  ours: {verdict}")
    print(f"{agreed} of {len(small)} verdicts agree")
