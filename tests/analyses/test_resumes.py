"""Jobs that train on from their own checkpoints, in our restart or by themselves."""

import textwrap

import pytest
import torch

from shapespec import dry_run
from tests.analyses.scripts import cases, job_of, marked_finding

JOB = """
import copy, os, torch
from torch.optim.lr_scheduler import *
from torch.utils.data import DataLoader
def launch(until):
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    loader = DataLoader(torch.randn(2 * {batches}, 2), 2)
    model, first, step = torch.nn.Linear(2, 1).to(device), 0, 0
    average = copy.deepcopy(model).requires_grad_(False)
    optimizer = torch.optim.Adam(model.parameters(), 0.1)
    schedule = {schedule}
    scaler = torch.amp.GradScaler(device, init_scale=1.0, growth_interval={growth})
    parts = dict(model=model, average=average, optimizer=optimizer)
    parts |= dict(schedule=schedule, scaler=scaler)
    if os.path.exists("last.pt"):
        saved = torch.load("last.pt", weights_only=False)  # here
        for name in parts.keys() - {forgotten}:
            parts[name].load_state_dict(saved[name])
{resume}
    for epoch in range(first, until):
        for x in loader:
            {before}
            scaler.scale(model(x.to(device)).square().mean()).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
            step += 1
            for own, live in zip(average.parameters(), model.parameters()):
                own.lerp_(live.detach(), 0.1)
        {each_epoch}
        state = {{name: part.state_dict() for name, part in parts.items()}}
        torch.save(state | dict(epoch=epoch, step=step), "last.pt")
    return torch.cat([model.weight, average.weight]).detach(), scaler.get_scale()
{launches}
"""
COUNTS_ON = "first, step = saved['epoch'] + 1, saved['step']"
USUAL = {
    "batches": 4,
    "schedule": "CosineAnnealingLR(optimizer, 4)",
    "growth": 10**6,
    "forgotten": "set()",
    "resume": COUNTS_ON,
    "before": "pass",
    "each_epoch": "schedule.step()",
    "launches": "launch(2)\nresult = launch(4)",
}
RESTARTED = {"launches": "launch(4)", "batches": 3000}
BY_HAND = {
    "schedule": "torch.nn.Identity()",
    "before": "optimizer.param_groups[0]['lr'] = 0.1 / (1 + step)",
    "each_epoch": "pass",
}
ALL_BUT_WEIGHTS = "{'optimizer', 'schedule', 'average', 'scaler'}"


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def job(folder, **parts):
    parts = USUAL | parts
    return job_of(
        JOB.format(**parts | {"resume": textwrap.indent(parts["resume"], " " * 8)}), folder
    )


def ends_as_without_a_break(folder, parts):
    results = []
    for launches in (USUAL["launches"], "result = launch(4)"):
        results.append(job(folder, **parts | {"launches": launches})()["result"])
        (folder / "last.pt").unlink()
    return torch.allclose(results[0][0], results[1][0]) and results[0][1] == results[1][1]


FAULTS = {
    "moments": {"forgotten": "{'optimizer'}"},
    "counts from 0 again": {"forgotten": "{'schedule'}"},
    "is not the one that was saved": {"forgotten": "{'average'}"},
    "from the live weights": {
        "resume": COUNTS_ON + "\naverage.load_state_dict(model.state_dict())"
    },
}
LATER_FAULTS = {  # which the first epoch's save does not show
    "loss scale": {"forgotten": "{'scaler'}", "growth": 2},
    "the learning rate is 0.1, and was 0.025": {
        "schedule": "ExponentialLR(optimizer, 0.5)",
        "resume": COUNTS_ON + "\noptimizer.param_groups[0]['lr'] = 0.1",
    },
}


@pytest.mark.parametrize(("text", "parts"), [*FAULTS.items(), *LATER_FAULTS.items()])
def test_a_job_that_resumes_by_itself(text, parts, tmp_path):
    finding = marked_finding(dry_run(job(tmp_path, **parts)), "resume-mismatch")
    assert text in finding.message and "after step 8" in finding.notes[-1]
    assert not ends_as_without_a_break(tmp_path, parts)


def test_a_long_job_in_our_restart(tmp_path):
    report = dry_run(job(tmp_path, forgotten=ALL_BUT_WEIGHTS, **RESTARTED))
    finding = marked_finding(report, "resume-mismatch")
    schedule, average, saved = finding.notes
    assert "moments" in finding.message and "not from 1," in schedule
    assert "moving average" in average and "after step 3,000" in saved


@cases(
    everything={},
    constant_factor={"schedule": "ExponentialLR(optimizer, 0.5)", "forgotten": "{'schedule'}"},
    schedule_from_the_epoch={
        "schedule": "LambdaLR(optimizer, lambda n: 0.5 if n + first > 2 else 1)",
        "forgotten": "{'schedule'}",
    },
    rate_from_the_step=BY_HAND,
    schedule_told_the_epoch={"each_epoch": "schedule.step(epoch + 1)", "forgotten": "{'schedule'}"},
)
@pytest.mark.filterwarnings("ignore:The epoch parameter")
def test_the_same_job(parts, tmp_path):
    assert dry_run(job(tmp_path, **parts)).findings == []
    assert ends_as_without_a_break(tmp_path, parts)


@cases(
    everything={},
    rate_from_the_step=BY_HAND,
    fine_tuning={"forgotten": ALL_BUT_WEIGHTS, "resume": ""},
)
def test_no_skip_makes_a_difference_in_our_restart(parts, tmp_path):
    report = dry_run(job(tmp_path, **parts | RESTARTED))
    assert report.findings == [] and report.coverage["restarted"], str(report)


def test_only_weights_are_a_fine_tuning_unless_the_counters_go_on(tmp_path):
    assert dry_run(job(tmp_path, forgotten=ALL_BUT_WEIGHTS, resume="")).findings == []
    marked_finding(dry_run(job(tmp_path, forgotten=ALL_BUT_WEIGHTS)), "resume-mismatch")


ONE_PASS = """
import os, torch
from torch.utils.data import DataLoader
torch.manual_seed(0)
data, model, step = torch.randn(8000, 2), torch.nn.Linear(2, 1), 0
optimizer = torch.optim.Adam(model.parameters())
if os.path.exists("last.pt"):
    saved = torch.load("last.pt")  # here
    model.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])
    step = {step}
for epoch in range({epochs}):
    for x in {loader}:
        model(x).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
        step += 1
        if step % 1000 == 0:
            state = dict(model=model.state_dict(), optimizer=optimizer.state_dict(), step=step)
            torch.save(state, "last.pt")
"""


@pytest.mark.parametrize(
    ("step", "epochs", "loader", "is_fault"),
    [
        ("saved['step']", 1, "DataLoader(data, 2)", True),
        ("saved['step']", 1, "DataLoader(data[2 * step:], 2)", False),
        ("saved['step'] // 4000 * 4000", 1, "DataLoader(data, 2)", False),
        ("saved['step']", 5, "DataLoader(data, 2)", False),
    ],
)
def test_the_place_in_the_data(step, epochs, loader, is_fault, tmp_path):
    report = dry_run(job_of(ONE_PASS.format(step=step, epochs=epochs, loader=loader), tmp_path))
    if is_fault:
        assert "1,000 steps is read again" in marked_finding(report, "resume-mismatch").message
    else:
        assert report.findings == [], str(report)


JAX = """
import os, pickle, jax, jax.numpy as jnp, optax
optimizer = optax.adam(0.1)
weights, first = jax.random.normal(jax.random.key(0), (4, 4)), 0
state = optimizer.init(weights)
if os.path.exists("last.pkl"):
    with open("last.pkl", "rb") as file:  # here
        {restored} = pickle.load(file)
@jax.jit
def update(weights, state):
    updates, state = optimizer.update(jax.grad(lambda w: jnp.square(w).sum())(weights), state)
    return optax.apply_updates(weights, updates), state
for step in range(first, 50000):
    weights, state = update(weights, state)
    if step % 1000 == 999:
        with open("last.pkl", "wb") as file:
            pickle.dump(jax.device_get((weights, state)) + (step + 1,), file)
"""


@pytest.mark.parametrize(
    "restored", ["weights, state, first", "weights, _, first", "weights, _, _"]
)
def test_in_jax(restored, tmp_path):
    pytest.importorskip("optax")
    report = dry_run(job_of(JAX.format(restored=restored), tmp_path))
    assert report.coverage["restarted"]
    if restored == "weights, _, first":
        assert "back at step 0" in marked_finding(report, "resume-mismatch").message
    else:
        assert report.findings == [], str(report)
