"""Short jobs, and verdicts that hang on a skip, are settled by a run that skips nothing."""

import json
import os
import subprocess
import sys
import textwrap

import pytest
import torch

from shapespec import dry_run
from shapespec.cli.main import main
from shapespec.run.driver import reruns
from tests.run.skipping.jobs import HEAD, fault, is_unconfirmed, run

LOOP = "for step in range(1, 301):\n    loss = train()\n"
SCORED = (
    "best, bad = float('inf'), 0\nfor epoch in range(30):\n"
    "    for _ in range(10): train()\n"
    "    with torch.no_grad():\n"
    "        score = torch.nn.functional.mse_loss(model(X.cuda()), Y.cuda()).item()\n"
)
DATA = "X, Y = torch.randn(32, 4), torch.randn(32, 4)\n"

FAULTY = {
    "a dict": "seen = {}\n" + LOOP + "    seen[step] = 1\nif 150 in seen: wrong()",
    "a test on text": LOOP + "    if str(step).startswith('17') and step > 99: wrong()",
    "behind an error of our own": "seen = {}\n" + LOOP + "    seen[step] = 1\nseen[150]\nwrong()",
    "a file with a digit": LOOP + "    if step % 50 == 0: pass\nopen('test.h5')  # FAULT",
    "early stopping": DATA
    + SCORED
    + "    best, bad = min(best, score), (bad + 1) * (score >= best)\n    if bad == 3: wrong()",
    "a plateau schedule": DATA
    + "plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=2)\n"
    + SCORED
    + "    plateau.step(score)\n    if optimizer.param_groups[0]['lr'] < 0.1: wrong()",
    "a loop that counts a loader's batches itself": "data = loader(60)\nbatches = iter(data)\n"
    "list(map(lambda _: train(next(batches)[0]), range(len(data))))\nwrong()",
}
CLEAN = {
    "a set": "seen = set()\n" + LOOP + "    seen.add(step)\nassert len(seen) == 300, 'device'",
    "files": LOOP + "    if step % 10 == 0: open(f'{step}.pt', 'w').close()\nos.stat('150.pt')",
    "a schedule's rate": "plan = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 300)\n"
    + LOOP
    + "    plan.step()\nassert optimizer.param_groups[0]['lr'] < 1e-9",
    "data that each start adds to": "open(f'{time.time_ns()}.shard', 'w').close()\n"
    + HEAD
    + LOOP
    + "assert sum(name.endswith('.shard') for name in os.listdir()) == 1",
    "an exclusive folder": "os.mkdir('run')\nopen('run/settings', 'x').close()\nseen = set()\n"
    + HEAD
    + LOOP
    + "    seen.add(step)\nassert len(seen) == 300",
}


@pytest.mark.parametrize("name", FAULTY)
def test_a_fault_that_jumps_miss_is_found(tmp_path, name):
    assert "this would happen" in fault(run(tmp_path, FAULTY[name]))


@pytest.mark.parametrize("name", CLEAN)
def test_a_clean_job_is_followed_to_its_end(tmp_path, name):
    prepares = name in ("data that each start adds to", "an exclusive folder")
    report = run(tmp_path, CLEAN[name], head="import os, time\n" if prepares else HEAD)
    assert report.findings == [] and report.coverage["complete"], report
    assert report.coverage["steps"] == [[1, 300]] and report.steps == 20


def test_a_short_job_whose_scores_are_costly_to_draw_is_started_once(tmp_path, capsys):
    body = """
        print('start')
        for _ in range(300):
            train()
            scores = model(torch.ones(2000, 4).cuda()).detach()[:, :1]
            (scores - scores.T).exp().sigmoid().tanh().argmax(1)[0].item()
    """
    report = run(tmp_path, body)
    assert report.coverage["complete"] and capsys.readouterr().out == "start\n"


def test_a_long_job_is_started_once(tmp_path, capsys):
    report = run(tmp_path, "print('start')\nfor _ in range(100_000): train()")
    assert report.coverage["complete"] and capsys.readouterr().out == "start\n"


@pytest.mark.parametrize(("test", "starts"), [("VERBOSE", 1), ("str(step) == 'x'", 2)])
def test_only_an_unforeseeable_test_earns_a_longer_run(tmp_path, capsys, monkeypatch, test, starts):
    monkeypatch.setattr(reruns, "SHORT_JOB", 0)
    run(tmp_path, f"print('start')\nVERBOSE = False\n{LOOP}    if {test}: wrong()")
    assert capsys.readouterr().out.count("start") == starts


def test_an_error_stands_unless_a_whole_run_gets_past_it(tmp_path, monkeypatch):
    monkeypatch.setattr(reruns, "LONG_JOB", 3000)
    body = "for (x,) in DataLoader(TensorDataset(torch.ones(4001, 4)), 2):\n    train(x.view(2, 4))"
    assert run(tmp_path, body).status == "failed"


def test_an_error_past_the_budget_says_how_to_settle_it(tmp_path, monkeypatch):
    monkeypatch.setattr(reruns, "LONG_JOB", 0)
    report = run(tmp_path, CLEAN["a set"])
    assert is_unconfirmed(report) and report.summary.startswith("incomplete, as an error at")
    (found,) = report.findings
    assert "at step 300" in found.message and "--steps 301 --no-late" in found.help
    assert run(tmp_path, CLEAN["a set"], steps=301, late=False).coverage["complete"]


def test_strict_fails_an_incomplete_run(tmp_path):
    (tmp_path / "train.py").write_text(HEAD + LOOP)
    assert main(["run", "train.py", "--strict"]) == 0
    assert main(["run", "train.py", "--no-late"]) == 0
    assert main(["run", "train.py", "--no-late", "--strict", "--json", "report.json"]) == 1
    data = json.loads((tmp_path / "report.json").read_text())
    assert data["coverage"]["reason"] == "late code was turned off"
    assert not [key for key in data if " " in key or key == "skips"]


def test_a_timeout_keeps_its_coverage(tmp_path):
    (tmp_path / "train.py").write_text(HEAD + "for _ in range(5): train()\nwhile True: pass")
    command = [sys.executable, "-m", "shapespec", "run", "train.py", "--timeout", "12", "--json=-"]
    data = json.loads(subprocess.run(command, capture_output=True, check=False).stdout)
    assert data["coverage"]["steps"] == [[1, 5]] and not data["coverage"]["complete"]


def test_the_second_start_finds_the_caller_s_objects_as_they_were():
    seen, calls = set(), 0

    def job():
        nonlocal calls
        calls += 1
        assert not seen and calls == 1
        optimizer = torch.optim.SGD(torch.nn.Linear(2, 2).parameters())
        for step in range(300):
            optimizer.step()
            seen.add(step)
        assert len(seen) == 300

    report = dry_run(job)
    assert report.findings == [] and report.coverage["steps"] == [[1, 300]]


def test_old_files_outlast_both_starts(tmp_path):
    os.mkdir("run")
    (tmp_path / "run" / "old.pt").write_text("old")
    body = CLEAN["an exclusive folder"].replace("os.mkdir('run')\n", "")
    assert run(tmp_path, body, head="").findings == []
    assert (tmp_path / "run" / "old.pt").read_text() == "old"


def test_a_restart_comes_from_a_late_checkpoint_too(tmp_path):
    body = """
        start = torch.load("last.pt")["step"] if os.path.exists("last.pt") else 0
        if start > 100: wrong()
        for step in range(start + 1, 301):
            train()
            if step % 50 == 0: torch.save({"step": step, **model.state_dict()}, "last.pt")
    """
    assert "on restart" in fault(run(tmp_path, body))


def test_ranks_that_stop_by_their_own_scores_hang(tmp_path):
    body = """
        import torch.distributed as dist
        dist.init_process_group("gloo")
        torch.manual_seed(dist.get_rank())
    """
    body = textwrap.dedent(body) + DATA + SCORED
    body += "    best, bad = min(best, score), (bad + 1) * (score >= best)\n"
    body += "    if bad == 2: break\n    dist.all_reduce(torch.ones(1))"
    assert run(tmp_path, body, ranks=2).status == "failed"
