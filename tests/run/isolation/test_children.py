"""A Python process that the job starts is dry-run too, or the run is inconclusive."""

import json
import logging
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time
import traceback
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from shapespec import dry_run
from shapespec.run.driver.scripts import run_script
from shapespec.run.kernel import processes
from tests.run.isolation.running import command, make_a_model, script, supervised, tree

PYTHON = sys.executable
FORK = multiprocessing.get_context("fork")

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*")


def wrong_shape():
    torch.nn.Linear(4, 4)(torch.ones(2, 5))


def train_for_ever():
    optimizer = torch.optim.SGD((model := make_a_model()).parameters())
    while True:
        model(torch.ones(2)).sum().backward()
        optimizer.step()
        optimizer.zero_grad()


def in_a_fork(target, *args):
    process = FORK.Process(target=target, args=args)
    process.start()
    return process


@pytest.mark.parametrize(
    "start",
    [
        lambda: subprocess.run([PYTHON, "-u", "child.py", "x"]),
        lambda: subprocess.run([PYTHON, "-m", "child", "x"], env={}, check=True),
        lambda: subprocess.Popen([PYTHON, "child.py", "x"]),
        lambda: os.system(f"PYTHONPATH=. {PYTHON} child.py x"),
        lambda: os.execv(PYTHON, [PYTHON, "child.py", "x"]),
        lambda: os.waitpid(os.posix_spawn(PYTHON, [PYTHON, "child.py", "x"], os.environ), 0),
    ],
)
def test_a_child_is_guarded_and_its_fault_counts(start):
    Path("old").write_text("precious")
    script("import sys\nopen('old', 'w').close()\nassert sys.argv[1:] != ['x']", "child.py")
    report = dry_run(start, protect_files=True)
    assert [(f.code, Path(f.file).name, f.line) for f in report.findings] == [
        ("exception", "child.py", 3)
    ]
    assert tree()["old"] == b"precious"


@pytest.mark.parametrize("method", ["spawn", "forkserver", "fork"])
def test_multiprocessing_is_followed(method):
    source = f"""
        import multiprocessing
        def work(n):
            return 1 / n
        if __name__ == "__main__":
            context = multiprocessing.get_context("{method}")
            with context.Pool(1) as pool:
                assert pool.map(work, [1, 2]) == [1, 0.5]
            context.Process(target=work, args=(0,)).start()
    """
    (finding,) = run_script(script(source)).findings
    assert finding.line == 3 and "ZeroDivisionError" in finding.message


def test_a_spawned_child_never_really_trains():
    source = """
        import multiprocessing
        def work():
            import torch
            model = torch.nn.Linear(8, 8).to("cuda" if torch.cuda.is_available() else "cpu")
            torch.save(model.state_dict(), "new.pt")
            model(torch.ones(2, 8))
        if __name__ == "__main__":
            process = multiprocessing.get_context("spawn").Process(target=work)
            process.start()
            process.join()
    """
    report = run_script(script(source))
    assert [(f.code, f.line) for f in report.findings] == [("device-mismatch", 6)]
    assert list(tree()) == ["train.py"]


def test_a_forked_child_s_fault_counts(level):
    (finding,) = supervised(lambda: in_a_fork(wrong_shape).join(), level)[0].findings
    assert (finding.code, finding.line) == (
        "shape-mismatch",
        wrong_shape.__code__.co_firstlineno + 1,
    )


def test_a_child_that_trains_stops_at_the_budget():
    report = dry_run(lambda: in_a_fork(train_for_ever).join(), steps=3)
    assert (report.status, report.steps) == ("ok", 3) and "in 1 child" in report.summary


def test_a_parent_that_waits_for_a_stopped_child_ends(monkeypatch):
    monkeypatch.setattr("shapespec.run.driver.watchdog.IDLE_SECONDS", 0.5)

    def job():
        in_a_fork(train_for_ever)
        FORK.SimpleQueue().get()

    assert dry_run(job, steps=2, timeout=60).status == "ok"


def test_a_result_that_a_stopped_child_never_wrote_is_no_fault():
    report = dry_run(lambda: (in_a_fork(train_for_ever).join(), open("result")), steps=2)  # noqa: SIM115
    assert [finding.code for finding in report.findings] == ["cut-short"]


def test_a_child_that_dies_is_inconclusive():
    report = dry_run(lambda: in_a_fork(lambda: (make_a_model(), os.abort())).join())
    assert [finding.code for finding in report.findings] == ["crashed"]


def test_a_raw_fork_does_not_return_to_the_caller():
    def job():
        if pid := os.fork():
            assert os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == 0

    assert dry_run(job).status == "ok"


def test_helpers_behave_as_they_would():
    def job():
        assert subprocess.run([PYTHON, "-c", "import absent"], capture_output=True).returncode == 1
        assert os.system(f"{PYTHON} -c 'raise SystemExit(4)'") == 4 << 8
        assert subprocess.check_output([PYTHON, "-"], input=b"print(__name__)") == b"__main__\n"
        with ProcessPoolExecutor(1, FORK) as pool:
            assert pool.submit(abs, -1).result() == 1

    assert dry_run(job).findings == []


@pytest.mark.parametrize(
    "start",
    [
        lambda: subprocess.run([PYTHON, "-I", "child.py"]),
        lambda: os.system(f"true && {PYTHON} -u -E child.py"),
        pytest.param(
            lambda: os.system(f"env -i {PYTHON} child.py"),
            marks=pytest.mark.skipif(sys.platform != "linux", reason="it needs /proc"),
        ),
    ],
)
def test_a_child_that_can_t_be_followed_never_trains(start):
    script("import torch\nopen('trained', 'w').close()", "child.py")
    report = dry_run(start)
    assert report.status == "inconclusive" and "child.py" in report.findings[0].message
    assert list(tree()) == ["child.py"]


@pytest.mark.parametrize("is_faulty", [False, True])
def test_children_that_join_a_process_group_are_compared(is_faulty):
    def work(rank):
        dist.init_process_group("gloo", "tcp://127.0.0.1:29500", rank=rank, world_size=2)
        dist.broadcast_object_list(names := ["run" if rank == 0 else None])
        assert names == ["run"]
        dist.all_reduce(torch.ones(2 + rank * is_faulty))

    report = dry_run(lambda: [child.join() for child in [in_a_fork(work, r) for r in range(2)]])
    assert [finding.code for finding in report.findings] == ["collective-mismatch"] * is_faulty


def test_a_launcher_that_the_job_starts_is_not_really_run():
    script("import os\nassert os.environ['LOCAL_RANK'] != '1'", "child.py")
    line = [PYTHON, "-m", "torch.distributed.run", "--nproc_per_node=2", "child.py"]
    (finding,) = dry_run(lambda: subprocess.run(line, check=True)).findings
    assert (finding.line, finding.ranks) == (2, (1,))


def exits_in_the_handler(status):
    try:
        wrong_shape()
    except Exception:
        sys.exit(status)


def exits_later(show):
    try:
        wrong_shape()
    except Exception:
        show()
    sys.exit(1)


@pytest.mark.parametrize(
    "job",
    [
        lambda: exits_in_the_handler(1),
        lambda: exits_in_the_handler(0),
        lambda: exits_later(traceback.print_exc),
        lambda: exits_later(lambda: logging.exception("failed")),
    ],
)
def test_a_fault_under_a_wrapper_is_reported_on_its_own_line(job):
    (finding,) = dry_run(job).findings
    assert (finding.code, finding.line) == (
        "shape-mismatch",
        wrong_shape.__code__.co_firstlineno + 1,
    )


def test_a_model_can_be_sent_to_a_spawned_child():
    source = """
        import multiprocessing
        def work(model):
            import torch
            model(torch.ones(5))
        if __name__ == "__main__":
            import torch
            spawn = multiprocessing.get_context("spawn")
            spawn.Process(target=work, args=(torch.nn.Linear(4, 4),)).start()
    """
    assert [(f.code, f.line) for f in run_script(script(source)).findings] == [
        ("shape-mismatch", 4)
    ]


@pytest.mark.parametrize("in_thread", [False, True])
def test_a_job_that_kills_itself_after_its_child_failed_has_not_crashed(in_thread):
    def job():
        (child := FORK.Process(target=wrong_shape)).start()
        child.join()
        end = partial(os.kill, os.getpid(), signal.SIGKILL)
        threading.Thread(target=end).start() if in_thread else end()
        time.sleep(30)

    report, _ = supervised(job, "python")
    assert [found.code for found in report.findings] == ["shape-mismatch"]
    assert "killed itself" in report.summary


def test_lightning_s_own_launcher_is_followed():
    source = """
        import lightning, torch
        class Model(lightning.LightningModule):
            def training_step(self, batch):
                return self.layer(batch[:, self.global_rank :]).sum()
            def configure_optimizers(self):
                return torch.optim.SGD(self.parameters())
        model = Model()
        model.layer = torch.nn.Linear(4, 1)
        trainer = lightning.Trainer(accelerator="gpu", devices=2, strategy="ddp", max_steps=2)
        trainer.fit(model, torch.utils.data.DataLoader(torch.ones(16, 4), 4))
    """
    done = subprocess.run(command(script(source), "--json=-"), capture_output=True, text=True)
    findings = json.loads(done.stdout)["findings"]
    assert [(f["code"], f["line"]) for f in findings] == [("shape-mismatch", 4)], done.stderr
    assert list(tree()) == ["train.py"]


def test_a_fault_under_hydra_is_reported_on_its_own_line():
    pytest.importorskip("hydra")
    source = """
        import hydra
        @hydra.main(version_base=None)
        def main(config):
            1 / 0
        main()
    """
    done = subprocess.run(command(script(source), "--json=-"), capture_output=True, text=True)
    assert [finding["line"] for finding in json.loads(done.stdout)["findings"]] == [4]


def test_a_child_that_has_ended_costs_no_look_at_all_processes(monkeypatch):
    looks, running = [], processes.running
    monkeypatch.setattr(processes, "running", lambda: looks.append(1) or running())

    def job():
        subprocess.run(["true"], check=True)
        time.sleep(0.3)
        looks.clear()
        time.sleep(0.3)
        assert not looks

    assert dry_run(job).findings == []
