import sys

import pytest
import torch
from torch import nn

from shapespec import ShapeSpecError, dry_run, register_rule
from shapespec.run.kernel import budget
from tests.run.torch.helpers import clean, computed, only_finding


def sgd():
    return torch.optim.SGD(nn.Linear(1, 1).parameters())


def test_an_endless_loop_stops_after_the_budget():
    done = []

    def job():
        first, second = sgd(), sgd()
        while True:
            first.step()
            second.step()
            done.append(True)

    report = clean(job, steps=7)
    assert report.steps == len(done) == 7
    assert "stopped at the step budget" in report.summary and "7 optimizer steps" in report.summary


def test_code_after_a_loop_that_just_fits_is_reached():
    def job():
        optimizer = sgd()
        for _ in range(3):
            optimizer.step()
        raise ValueError("reached")

    assert only_finding(job, steps=3).message == "ValueError: reached"


def test_a_bare_except_cannot_keep_the_loop_going():
    def job():
        optimizer = sgd()
        while True:
            try:
                optimizer.step()
            except:  # noqa: E722
                continue

    tracer = sys.gettrace()
    assert clean(job, steps=2).steps == 2 and sys.gettrace() is tracer


@pytest.mark.parametrize("backward", [False, True])
def test_loops_without_an_optimizer_are_bounded(backward, monkeypatch):
    monkeypatch.setattr(budget, "OPS_PER_STEP", 2000)

    def job():
        while True:
            loss = computed(2).sum()
            if backward:
                loss.backward()

    assert ("in a row" if backward else "without an optimizer") in clean(job, steps=1).summary


@pytest.mark.parametrize(
    ("code", "status"), [(0, "ok"), (None, "ok"), (3, "failed"), ("no", "failed")]
)
def test_exits(code, status):
    assert dry_run(lambda: sys.exit(code)).status == status


@pytest.mark.parametrize(
    "call",
    [
        lambda: dry_run("train.py"),
        lambda: dry_run(lambda needed: None),
        lambda: dry_run(print, steps=0),
        lambda: dry_run(print, ranks=1.5),
        lambda: dry_run(print, max_memory="plenty"),
        lambda: dry_run(print, stubs=["flash-attn"]),
        lambda: dry_run(lambda: dry_run(print)),
    ],
)
def test_wrong_usage(call):
    with pytest.raises(ShapeSpecError):
        call()


def attend(name):
    import flash_attn.ops
    import triton

    @triton.jit
    def kernel(): ...

    assert getattr(flash_attn, name)(computed(2, 4)).shape == (2, 4)


def test_a_stub_imports_and_is_inconclusive_until_it_has_a_rule():
    stubs = ["flash_attn", "triton"]
    assert "--stub flash_attn" in only_finding(lambda: attend("anything")).help
    assert only_finding(lambda: attend("no_rule"), stubs=stubs).code == "unsupported"
    register_rule("flash_attn.has_a_rule", lambda query: query)
    clean(lambda: attend("has_a_rule"), stubs=stubs)
    assert "flash_attn" not in sys.modules


def test_a_custom_operator_is_inconclusive_until_it_has_a_rule():
    @torch.library.custom_op("shapespec_tests::halve", mutates_args=())
    def halve(source: torch.Tensor) -> torch.Tensor:
        return source[::2].clone()

    def job():
        assert halve(computed(6).detach()).shape == (3,)

    assert only_finding(job).code == "unsupported"
    register_rule("torch.ops.shapespec_tests.halve", lambda x: type(x)((len(x) // 2,), x.dtype))
    clean(job)


def test_a_fault_after_an_optional_import_has_failed_is_the_jobs_own():
    def job(then):
        try:
            import mamba_ssm  # noqa: F401
        except ImportError:
            if then is None:
                raise RuntimeError("please install the engine") from None
            then()

    assert only_finding(lambda: job(None)).code == "unsupported"
    assert only_finding(lambda: job(lambda: computed(2, 4).view(3))).code == "shape-mismatch"
