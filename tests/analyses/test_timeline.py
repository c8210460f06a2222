"""The chart's timeline: one training step, in named phases, with the peak in it."""

from itertools import groupby

import pytest

from shapespec import dry_run

torch = pytest.importorskip("torch")


def phases(job):
    report = dry_run(job)
    timeline = report.memory["timeline"]
    assert report.findings == [] and max(x["bytes"] for x in timeline) == report.peak_bytes
    return [phase for phase, _ in groupby(moment["phase"] for moment in timeline)]


@pytest.mark.parametrize(
    ("passes", "scored_rows", "more"), [(1, 8, []), (6, 8, []), (1, 4096, ["evaluation"])]
)
def test_an_evaluation_is_shown_only_if_it_has_the_peak(passes, scored_rows, more):
    def job():
        model = torch.nn.Sequential(torch.nn.Linear(64, 512), torch.nn.Linear(512, 8)).cuda()
        optimizer = torch.optim.Adam(model.parameters(), fused=True)
        for _ in range(3):
            for _ in range(3):
                for _ in range(passes):
                    model(torch.ones(256, 64).cuda()).sum().backward()
                optimizer.step(), optimizer.zero_grad()
            with torch.no_grad():
                for _ in range(4):
                    model(torch.ones(scored_rows, 64).cuda())

    found = phases(job)
    assert found[-3 - len(more) :] == ["forward", "backward", "update", *more]
    assert found[: -3 - len(more)] in ([], ["forward", "backward"] * (passes > 1))


def test_a_peak_between_steps_is_no_part_of_the_forward_pass():
    def job():
        model = torch.nn.Linear(64, 8).cuda()
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for step in range(6):
            if step == 3:
                torch.ones(1 << 24, device="cuda")
            model(torch.ones(4, 64).cuda()).sum().backward()
            optimizer.step(), optimizer.zero_grad()

    timeline = dry_run(job).memory["timeline"]
    assert [moment["phase"] for moment in timeline if moment["bytes"] > 1 << 24] == ["other"]


def test_a_jitted_step_is_one_phase():
    jax = pytest.importorskip("jax")

    def job():
        def loss(weights, x):
            return jax.numpy.tanh(x @ weights).sum()

        step = jax.jit(lambda weights, x: weights - jax.grad(loss)(weights, x))
        weights = jax.random.normal(jax.random.key(0), (512, 512))
        for _ in range(3):
            weights = step(weights, jax.numpy.ones((4096, 512)))

    assert phases(job) == ["step"]


def test_a_peak_just_over_the_limit_is_told_from_it():
    report = dry_run(lambda: torch.ones((4 << 30) + 3_000_000, device="cuda"), max_memory="16GiB")
    assert report.findings[0].message == "the peak of 16.01 GiB exceeds 16.00 GiB"
    assert "activations 16.0 GiB" in str(report)
