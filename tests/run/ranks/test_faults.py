import json
import linecache
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist

from shapespec import dry_run
from tests.run.ranks import jobs


@pytest.mark.parametrize("job", jobs.JOBS)
def test_fault_is_found_on_its_line_and_its_twin_is_clean(job):
    (finding,) = dry_run(lambda: jobs.start(job, True), ranks=2).findings
    assert finding.severity == "error"
    assert finding.code in ("collective-mismatch", "unmatched-send")
    assert job.__name__ in linecache.getline(finding.file, finding.line).partition("# FAULT")[2]
    assert dry_run(lambda: jobs.start(job, False), ranks=2).findings == []


def test_real_gloo_gives_the_same_verdicts(tmp_path):
    command = [sys.executable, jobs.__file__, str(tmp_path)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=600, check=True)
    assert json.loads(result.stdout.splitlines()[-1]) == {
        job.__name__: [False, True] for job in jobs.JOBS
    }


def test_a_guess_that_follows_a_mismatch_does_not_excuse_it():
    def job():
        dist.init_process_group("gloo")
        if dist.get_rank() == 0:
            dist.all_reduce(torch.ones(1))
        else:
            dist.broadcast(seed := torch.zeros(1), src=0)
            seed.item()

    assert [f.code for f in dry_run(job, ranks=2).findings] == ["collective-mismatch"]
