"""A run always ends, says how, and leaves no process."""

import ctypes
import json
import os
import pty
import queue
import random
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest
import torch

from shapespec import dry_run
from shapespec.core.errors import SpecValueError
from shapespec.run.isolation import progress
from tests.run.isolation.running import (
    command,
    make_a_model,
    processes_in,
    script,
    supervised,
    tree,
    wait_until,
)

ENDLESS = """
    import os, subprocess, time
    os.makedirs("out", exist_ok=True)
    log = open(f"out/log{os.environ['RANK']}", "w")
    subprocess.Popen("sleep 100 &", shell=True, start_new_session=True)
    print("started", flush=True)
    while True:
        try:
            log.write("loss 0.5"), log.flush(), time.sleep(0.01)
        except BaseException:
            pass
"""


def line_of(function, offset):
    return function.__code__.co_firstlineno + offset


def in_process(job, **options):
    return dry_run(job, protect_files=True, **options)


def in_a_rank(job, **options):
    return supervised(job, **options)[0]


@pytest.fixture
def start(tmp_path, level):
    """Starts the command on two ranks that never end, and afterwards checks that all is gone."""
    (scratch := tmp_path / "scratch").mkdir()
    script(ENDLESS)

    def start(*words):
        environment = {**os.environ, "TMPDIR": str(scratch), "SHAPESPEC_GUARD": level}
        words = command("train.py", "--ranks", "2", *words)
        return subprocess.Popen(
            words, env=environment, stdout=subprocess.PIPE, text=True, start_new_session=True
        )

    yield start
    wait_until(lambda: not processes_in(scratch))
    assert list(tree()) == ["train.py"] and tree(scratch) == {}


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
@pytest.mark.parametrize("level", ["overlay", "landlock", "python"], indirect=True)
@pytest.mark.parametrize("send", [os.kill, os.killpg])
def test_a_signal_ends_everything(start, number, send):
    with start() as run:
        assert run.stdout.readline() == "started\n"
        time.sleep(random.Random(number).random() / 10)
        send(run.pid, number)
        output = run.communicate(timeout=60)[0]
    if number != signal.SIGKILL:
        assert run.returncode == 128 + number
        assert f"inconclusive: interrupted by {number.name}" in output


def test_a_timeout_names_the_line_of_each_rank(monkeypatch):
    monkeypatch.setattr("shapespec.run.ranks.launch._cores", lambda: 3)

    def job():
        if os.environ["RANK"] == "1":
            threading.Event().wait()
        ctypes.PyDLL(None).sleep(100), time.sleep(100)  # which holds the GIL

    dry_run(make_a_model, ranks=2)  # torch's lazy imports
    report = in_a_rank(job, ranks=3, timeout=4)
    (finding,) = report.findings
    assert report.status == "inconclusive" and finding.code == "timeout"
    places = {note.partition(" at ")[0]: int(note.rpartition(":")[2]) for note in finding.notes}
    assert places == {"ranks 0, 2": line_of(job, 3), "rank 1": line_of(job, 2)}


def swallows_everything():
    make_a_model()
    Path("DONE").touch()
    while True:
        try:
            time.sleep(100)
        except:  # noqa: E722
            continue


def waits_for_a_program():
    make_a_model()
    os.system("sleep 100")


@pytest.mark.parametrize("run", [in_process, in_a_rank])
@pytest.mark.parametrize(("job", "offset"), [(swallows_everything, 5), (waits_for_a_program, 2)])
def test_a_timeout_can_t_be_caught(run, job, offset):
    in_process(make_a_model)  # torch's lazy imports
    (finding,) = run(job, timeout=8).findings
    assert (finding.code, finding.line) == ("timeout", line_of(job, offset)) and tree() == {}


def test_a_timeout_outside_the_main_thread():
    def spin():
        while True:
            pass

    reports = []
    thread = threading.Thread(target=lambda: reports.append(dry_run(spin, timeout=0.3)))
    thread.start()
    thread.join(30)
    assert reports[0].findings[0].code == "timeout"


@pytest.mark.parametrize("seconds", [0, -1, float("nan"), float("inf"), "3", True])
def test_a_senseless_timeout_is_refused(seconds):
    with pytest.raises(SpecValueError, match="timeout"):
        dry_run(lambda: None, timeout=seconds)


def catches_its_signal(number):
    signal.signal(number, lambda *_: sys.exit(0))
    os.mkdir("checkpoint-5")
    torch.save(make_a_model(), "checkpoint-5/model.pt")
    try:
        os.kill(os.getpid(), number)
        time.sleep(30)
    except KeyboardInterrupt:
        pass


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_that_the_script_catches_is_never_ok(number):
    report = in_a_rank(lambda: catches_its_signal(number))
    assert (report.status, report.signal, tree()) == ("inconclusive", number, {})


@pytest.mark.parametrize("ranks", [1, 2])
def test_ctrl_c_reaches_the_caller_after_the_cleanup(ranks):
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            in_process(
                lambda: os.environ.get("RANK") == "1" or catches_its_signal(signal.SIGINT),
                ranks=ranks,
            )
        assert tree() == {} and signal.getsignal(signal.SIGINT) is signal.default_int_handler
    finally:
        signal.signal(signal.SIGINT, before)


def segfaults():
    ctypes.string_at(0)


def exits_in_a_thread():
    threading.Thread(target=lambda: os._exit(3)).start()
    time.sleep(100)


@pytest.mark.parametrize(
    ("end", "status", "text"),
    [
        (segfaults, "inconclusive", "SIGSEGV"),
        (lambda: os.kill(os.getpid(), signal.SIGKILL), "inconclusive", "memory"),
        (lambda: os._exit(3), "failed", "exited with 3"),
        (exits_in_a_thread, "failed", "exited with 3"),
        (lambda: ctypes.CDLL(None)._exit(3), "failed", "exited with 3"),
        (lambda: ctypes.CDLL(None)._exit(0), "inconclusive", "before it had finished"),
    ],
)
def test_a_process_that_dies_still_gives_a_report(end, status, text):
    report = in_a_rank(lambda: (make_a_model(), Path("DONE").touch(), end()))
    (finding,) = report.findings
    assert report.status == status and text in finding.message and tree() == {}
    assert end is not segfaults or finding.line == line_of(segfaults, 1)


def test_a_thread_that_never_exits_holds_nothing_up():
    def job():
        batches = queue.Queue(2)
        threading.Thread(target=lambda: [batches.put(torch.ones(2)) for _ in range(99)]).start()
        optimizer = torch.optim.SGD((model := make_a_model()).parameters())
        while True:
            model(batches.get()).sum().backward()
            optimizer.step()
            optimizer.zero_grad()

    assert in_a_rank(job, steps=2, timeout=60).summary.startswith("stopped at the step budget")


@pytest.mark.parametrize("pause", [0.05, 0])
def test_ranks_that_poll_for_each_other_all_start(pause, monkeypatch):
    monkeypatch.setattr("shapespec.run.ranks.launch._cores", lambda: 2)
    monkeypatch.setattr("shapespec.run.ranks.launch._SPIN_SECONDS", 0.3)

    def job():
        Path(f"ready{os.environ['RANK']}").touch()
        while len(os.listdir()) < 5:
            if pause:
                time.sleep(pause)

    assert in_a_rank(job, ranks=5, timeout=60).status == "ok"


def test_a_stalled_run_says_where(monkeypatch, capfd):
    monkeypatch.setattr(progress, "STALL_SECONDS", 0.5)
    monkeypatch.setattr(progress, "_SHOW_SECONDS", 0.2)

    def job():
        time.sleep(2)

    assert in_a_rank(job).status == "ok"
    assert f"s: rank 0 at {__file__}:{line_of(job, 1)}" in capfd.readouterr().err


def test_a_terminal_shows_progress_and_the_json_has_the_timeout():
    ours, theirs = pty.openpty()
    words = command(script("import time; time.sleep(100)"), "--timeout", "3", "--json", "r.json")
    assert subprocess.run(words, stderr=theirs, stdout=subprocess.DEVNULL).returncode == 3
    assert b"shapespec: preparing, step 0, " in os.read(ours, 1000)
    assert json.loads(Path("r.json").read_text())["findings"][0]["line"] == 1
