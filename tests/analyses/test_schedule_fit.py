"""The rate over a job's true length, against real runs of the same jobs."""

import numpy as np
import pytest

from shapespec import dry_run
from shapespec.report.html import page
from tests.analyses.scripts import PARTS, assert_found, cases, job_of, marked_finding

SCHEDULER = "scheduler = torch.optim.lr_scheduler.{}  # here"
STEPPED = PARTS["update"] + "\nscheduler.step()"


@cases(
    given={"optimizer": "optimizer = torch.optim.SGD(model.parameters(), 1 // 10)  # here"},
    integer_division={
        "before": SCHEDULER.format("LambdaLR(optimizer, lambda n: n // 100)"),
        "update": STEPPED,
    },
    set_by_hand={
        "optimizer": "optimizer = torch.optim.Adam(model.parameters())  # here",
        "each_epoch": "optimizer.param_groups[0]['lr'] *= 0",
    },
)
def test_zero(parts, tmp_path):
    assert_found(tmp_path, "zero-learning-rate", "not moved('0.weight')", **parts)


JOB = """
import math, torch
from torch.optim.lr_scheduler import *
from torch.utils.data import DataLoader
model = torch.nn.Linear(2, 1)
loader = DataLoader(torch.randn(2 * {batches}, 2), 2)
epochs, rates = {epochs}, []
total = epochs * len(loader)
optimizer = torch.optim.SGD(model.parameters(), 0.1)  {mark}
schedule = {schedule}  # here
step = 0
for epoch in range(epochs):
    for number, x in enumerate(loader):
        model(x).square().mean().backward()
        if (number + 1) % {accumulated} == 0:
            {before}
            rates.append(optimizer.param_groups[0]["lr"])
            optimizer.step()
            optimizer.zero_grad()
            step += 1
            {each_step}
    {each_epoch}
"""
USUAL = {"batches": 400, "epochs": 30, "accumulated": 1, "mark": "", "before": "pass"}
BY_STEP = {"each_step": "schedule.step()", "each_epoch": "pass"}
BY_EPOCH = {"each_step": "pass", "each_epoch": "schedule.step()"}
BY_HAND = {"schedule": "None", "each_step": "pass", "each_epoch": "pass", "mark": "# here"}
SET = "optimizer.param_groups[0]['lr'] = 0.1 * "
WARM_COSINE = (
    "SequentialLR(optimizer, [LinearLR(optimizer, 0.01, total_iters={0}),"
    " CosineAnnealingLR(optimizer, {1} - {0})], [{0}])"
)


def job(folder, **parts):
    return job_of(JOB.format(**USUAL | parts), folder)


def stepped(how, schedule, **more):
    return how | {"schedule": schedule} | more


@pytest.mark.parametrize(
    ("parts", "code", "size"),
    [
        (stepped(BY_STEP, "ExponentialLR(optimizer, 0.9)"), "zero-learning-rate", "98% of"),
        (stepped(BY_STEP, "PolynomialLR(optimizer, total // 2)"), "zero-learning-rate", "50% of"),
        (BY_HAND | {"before": SET + "max(0, 1 - step / 3000)"}, "zero-learning-rate", "75% of"),
        (stepped(BY_EPOCH, WARM_COSINE.format(600, "total")), "schedule-length", "5.8% of 0.1"),
        (BY_HAND | {"before": SET + "min(1, step / 48000)"}, "schedule-length", "25.0% of 0.1"),
        (stepped(BY_EPOCH, "CosineAnnealingLR(optimizer, total)"), "schedule-length", "0.2% of"),
        (stepped(BY_EPOCH, "OneCycleLR(optimizer, 0.1, total)"), "schedule-length", "warm-up"),
        (
            stepped(BY_STEP, "PolynomialLR(optimizer, total)", accumulated=4),
            "schedule-length",
            "25.0% of the way",
        ),
        (stepped(BY_STEP, "MultiStepLR(optimizer, [15, 25])"), "schedule-length", "after 25 of"),
    ],
)
def test_a_schedule_of_another_length(parts, code, size, tmp_path):
    assert size in marked_finding(dry_run(job(tmp_path, **parts)), code).message


@cases(
    to_zero_at_the_end=stepped(BY_STEP, "PolynomialLR(optimizer, total, 2)"),
    by_epoch=stepped(BY_EPOCH, WARM_COSINE.format(3, "epochs")),
    long_decay_by_epoch=stepped(BY_EPOCH, "ExponentialLR(optimizer, 0.7)"),
    one_cycle=stepped(BY_STEP, "OneCycleLR(optimizer, 0.1, total)"),
    cycles=stepped(BY_STEP, "CosineAnnealingWarmRestarts(optimizer, 1000)"),
    sized_for_a_longer_job=stepped(BY_EPOCH, "CosineAnnealingLR(optimizer, 200)"),
    range_test=stepped(BY_STEP, "ExponentialLR(optimizer, 1.0001)"),
    endless_decay=stepped(BY_STEP, "LambdaLR(optimizer, lambda n: (n + 1) ** -0.5)"),
    plateau=stepped(
        BY_STEP | {"each_step": "schedule.step(1.0)"},
        "ReduceLROnPlateau(optimizer, patience=0)",
        batches=1,
    ),
    warm_up_by_hand=BY_HAND | {"before": SET + "min(1, step / 500)"},
)
def test_quiet(parts, tmp_path):
    report = dry_run(job(tmp_path, **parts))
    assert report.findings == [] and report.coverage["complete"], str(report)


def test_a_shortened_epoch_does_not_cut_a_warm_up_short(tmp_path):
    run = job(tmp_path, **stepped(BY_STEP, WARM_COSINE.format(100, "total")), epochs=1)
    report = dry_run(run, late=False)
    assert "ran to the end" in report.summary and report.findings == [], str(report)


def test_the_curve_is_that_of_a_real_run_also_where_steps_were_skipped(tmp_path):
    run = job(tmp_path, **stepped(BY_STEP, WARM_COSINE.format(300, "total")), epochs=8)
    report, real = dry_run(run), run()["rates"]
    (curve,) = report.to_dict()["learning_rate"]
    steps, rates = zip(*curve["points"], strict=True)
    assert len(report.coverage["steps"]) > 1 and max(np.diff(steps)) < 30 and steps[-1] == len(real)
    assert np.allclose(rates, [real[step - 1] for step in steps], atol=1e-6)
    assert "<polyline" in page(report) and "at step 3,200, at most 0.1." in page(report)


def test_working_out_the_curve_is_not_the_job_s_own_doing(tmp_path, capsys):
    factor = "def factor(n):\n    if n > 10**6:\n        print('late')\n    return 1\nstep = 0"
    text = JOB.format(
        **USUAL | stepped(BY_EPOCH, "LambdaLR(optimizer, lambda n: n < 1 or factor(n))")
    )
    (path := tmp_path / "job.py").write_text(text.replace("step = 0", factor, 1))
    report = dry_run(job_of(path.read_text(), tmp_path))
    assert "late" not in capsys.readouterr().out and report.findings == []


JAX = """
import jax, jax.numpy as jnp, optax
schedule = optax.{schedule}
optimizer = optax.MultiSteps(optax.adam(schedule), {accumulated})  # here
weights = jax.random.normal(jax.random.key(0), (4, 4))
state = optimizer.init(weights)
def update(pair, _):
    gradient = jax.grad(lambda w: jnp.square(w).sum())(pair[0])
    updates, state = optimizer.update(gradient, pair[1], pair[0])
    return (optax.apply_updates(pair[0], updates), state), None
step = jax.jit(lambda pair: {call})
for _ in range(6000):
    weights, state = step((weights, state))
"""
ONCE, SCANNED = "update(pair, None)[0]", "jax.lax.scan(update, pair, length=10)[0]"


@pytest.mark.parametrize(
    ("schedule", "accumulated", "call", "code"),
    [
        ("cosine_decay_schedule(0.1, 6000)", 1, ONCE, None),
        ("cosine_decay_schedule(0.1, 2000)", 3, ONCE, None),
        ("warmup_cosine_decay_schedule(0, 0.1, 10000, 60000)", 1, SCANNED, None),
        ("cosine_decay_schedule(0.1, 600)", 1, ONCE, "zero-learning-rate"),
        ("cosine_decay_schedule(0.1, 6000)", 4, ONCE, "schedule-length"),
        ("warmup_cosine_decay_schedule(0, 0.1, 10000, 60000)", 1, ONCE, "schedule-length"),
    ],
)
def test_in_jax(schedule, accumulated, call, code, tmp_path):
    pytest.importorskip("optax")
    text = JAX.format(schedule=schedule, accumulated=accumulated, call=call)
    report = dry_run(job_of(text, tmp_path))
    assert marked_finding(report, code) if code else report.findings == [], str(report)
