import pytest

from shapespec.run.skipping import jumps
from tests.run.skipping.jobs import fault, is_unconfirmed, run

pytestmark = pytest.mark.usefixtures("too_long_to_run_whole")

JOB = """
class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.calls = torch.nn.Embedding(50, 4), 0
    def forward(self, ids):
        {forward}
        x = self.embed(ids.cuda())
        for _ in range(100):
            x = x * 2 + 1
        return x.sum()
def evaluate(net):
    scores, kept, stream = torch.zeros(30), [], iter([0] * 20 + [50] * 10)
    for k in range(30):
        with torch.no_grad():
            scores[k] = net(torch.tensor([{id}])).item()
        {after}
    return scores
scores = evaluate(Net().cuda())
train()
"""
PLAIN = {"forward": "pass", "id": "0", "after": "pass"}


@pytest.fixture(autouse=True)
def _from_the_start(monkeypatch):
    monkeypatch.setattr(jumps, "MIN_RUN_OPS", 0)


def test_turns_that_are_alike_are_left_out(tmp_path):
    short, whole = (run(tmp_path, JOB.format(**PLAIN), late=late) for late in (True, False))
    assert short.findings == [] and "were all alike" in short.to_text(verbose=True)
    assert 5 * short.operations < whole.operations and short.peak_bytes == whole.peak_bytes


def test_their_missing_results_cause_no_error(tmp_path):
    assert is_unconfirmed(run(tmp_path, JOB.format(**PLAIN) + "assert (scores != 0).all()"))


@pytest.mark.parametrize(
    "change",
    [
        {"forward": "self.calls += 1; self.calls == 20 and wrong()"},
        {"after": "kept.append(0); len(kept) == 20 and wrong()"},
        {"after": "if k == 20: wrong()"},
    ],
)
def test_counters_lists_and_branches_still_count(tmp_path, change):
    assert fault(run(tmp_path, JOB.format(**PLAIN | change)))


@pytest.mark.parametrize("ids", ["50 * (k // 20 - k // 21)", "next(stream)"])
def test_new_ids_are_still_checked(tmp_path, ids):
    report = run(tmp_path, JOB.format(**PLAIN | {"id": ids}))
    assert [found.code for found in report.findings] == ["index-range"]


@pytest.mark.parametrize("form", ["list({} for _ in range(30))", "[{} for _ in range(30)]"])
def test_a_comprehension_keeps_its_length(tmp_path, form):
    scores = form.format("net(torch.tensor([0])).item()")
    job = JOB.format(**PLAIN).replace("scores = evaluate(Net().cuda())", "net = Net().cuda()")
    job += f"with torch.no_grad():\n    scores = {scores}\nassert len(scores) == 30\n"
    short, whole = (run(tmp_path, job, late=late) for late in (True, False))
    assert short.findings == [] and "were all alike" in short.to_text(verbose=True)
    assert 3 * short.operations < whole.operations
