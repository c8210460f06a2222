"""The verdict names the parts of a job that ran, and no others."""

import pytest

from tests.run.skipping.jobs import run

X = "torch.ones(2, 4).cuda()"
QUIETLY = f"with torch.no_grad(): model({X})"
TEACHER = "teacher = torch.nn.Linear(4, 4).cuda().eval()"


@pytest.mark.parametrize(
    ("before", "in_the_loop", "told"),
    [
        ("", "pass", " and the end"),
        ("", f"if step == 5:\n        {QUIETLY}", ", the evaluation and the end"),
        ("", f"model.eval(), model({X}), model.train()", ", the evaluation and the end"),
        ("", f"if step == 50:\n        {QUIETLY}", " and the end"),
        (TEACHER, f"with torch.no_grad(): teacher({X})", " and the end"),
        ("", "torch.save(model.state_dict(), 'last.pt')", ", the save and the end"),
        ("torch.save(model.state_dict(), 'first.pt')", "pass", " and the end"),
    ],
)
def test_what_ran(tmp_path, monkeypatch, before, in_the_loop, told):
    monkeypatch.chdir(tmp_path)
    report = run(tmp_path, f"{before}\nfor step in range(8):\n    {in_the_loop}\n    train()\n")
    assert str(report).splitlines()[-1] == f"ok: ran all 8 steps{told}"


def test_a_run_that_is_stopped_has_no_end(tmp_path):
    report = run(tmp_path, "for step in range(500):\n    train()\n", late=False, steps=4)
    assert str(report).endswith("late code was turned off; ran 4 of 500 steps")
