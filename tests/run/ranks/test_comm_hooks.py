import pytest

from shapespec import dry_run
from tests.analyses.scripts import DDP, RANKS, marked_finding, training

HOOK = f"""{DDP}
def hook(calls, bucket):
    calls.append([gradient.shape for gradient in bucket.gradients()])
    assert calls[-1] == [weight.shape for weight in bucket.parameters()]
    work = dist.all_reduce({{}}, async_op=True)  # here
    return work.get_future().then(lambda done: done.value()[0] / 2)
model.register_comm_hook(calls := [], hook)
"""


@pytest.mark.parametrize("reduced", ["bucket.buffer()", "bucket.buffer()[rank:]"])
def test_a_hook_of_the_users_is_run(reduced, tmp_path):
    job = training(tmp_path, before=HOOK.format(reduced), after_epoch="assert calls", **RANKS)
    report = dry_run(job, ranks=2)
    if "rank" in reduced:
        marked_finding(report, "collective-mismatch")
    else:
        assert report.findings == [], str(report)
