"""Other programs and C code change nothing outside. The servers here are the tests' own."""

import ctypes
import os
import shutil
import signal
import socket
import struct
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
import torch

from shapespec import dry_run
from tests.run.isolation.running import (
    live_or_supervised,
    make_a_model,
    supervised,
    training,
    tree,
    wait_until,
)
from tests.run.isolation.servers import BYTES, is_untouched, listener

pytestmark = pytest.mark.skipif(not shutil.which("curl"), reason="it needs curl")
either_way = pytest.mark.parametrize("is_supervised", [False, True], ids=["live", "supervised"])
CURL = ["curl", "-q", "-s"]
STARTS = [
    lambda words: subprocess.run(words, check=True),
    lambda words: subprocess.check_output(["sh", "-c", f"{' '.join(words)} && true"]),
    lambda words: os.system(" ".join(words)) and sys.exit("it failed"),
    lambda words: os.waitpid(os.posix_spawnp(words[0], words, os.environ), 0),
    lambda words: os.spawnvp(os.P_WAIT, words[0], words),
]


@pytest.fixture
def no_kernel(monkeypatch):
    monkeypatch.setenv("SHAPESPEC_GUARD", "python")


def after_training(action, **options):
    return dry_run(lambda: (training(int)(), action()), **options)


@either_way
@pytest.mark.parametrize("start", STARTS)
@pytest.mark.filterwarnings("ignore:.*fork.*")
def test_a_program_reaches_nothing_and_the_job_goes_on(start, web, is_supervised, kernel):
    job = training(lambda: start([*CURL, "-d", "loss", web.url]))
    report = live_or_supervised(job, is_supervised)
    assert report.findings == [] and not web.connections
    assert report.guard["network"] == ("kernel" if is_supervised else "programs")
    assert {each["host"] for each in report.held_back} == {web.host}


@pytest.mark.parametrize("start", STARTS)
@pytest.mark.filterwarnings("ignore:.*fork.*")
def test_without_the_kernel_it_is_not_started(start, web, no_kernel):
    report = dry_run(training(lambda: start([*CURL, "-d", "loss", web.url])))
    assert report.findings == [] and not web.connections and report.guard["network"] == "python"
    assert report.held_back and all("curl" in each["what"] for each in report.held_back)


@either_way
def test_a_program_downloads_before_the_model_and_runs_after_it(web, is_supervised, kernel):
    def work():
        assert subprocess.check_output(["wc", "-c", "data"]).split()[0] == b"%d" % len(BYTES)
        assert subprocess.call(["false"]) == 1

    def job():
        subprocess.run([*CURL, "-o", "data", web.url], check=True)
        training(work)()

    report = live_or_supervised(job, is_supervised)
    assert report.findings == [] and report.held_back == [] and tree() == {"data": BYTES}


@either_way
@pytest.mark.parametrize(
    "need",
    [
        lambda url: int(subprocess.check_output([*CURL, url])[:3] or None),
        lambda url: (os.system(f"curl -qso data {url}"), make_a_model(), Path("data").stat()),
    ],
)
def test_a_job_that_needs_a_program_s_download_names_the_host(need, web, is_supervised, kernel):
    job = lambda: (make_a_model(), need(web.url))  # noqa: E731
    (found,) = live_or_supervised(job, is_supervised).findings
    assert found.code == "held-back" and f"--allow-host {web.host}" in found.help
    assert live_or_supervised(job, is_supervised, [web.host]).held_back == [] != web.got


def test_what_a_held_program_would_have_printed_is_no_fault(no_kernel):
    report = after_training(lambda: int(subprocess.check_output(["echo", "3"])))
    assert [found.code for found in report.findings] == ["held-back"]


def test_our_own_nvidia_smi_needs_no_kernel(no_kernel):
    def ask():
        assert b"GPU" in subprocess.check_output("nvidia-smi -L", shell=True)

    assert after_training(ask).findings == []


@pytest.mark.parametrize("level", ["overlay", "python"])
def test_a_fault_after_a_program_is_still_found(level, web, monkeypatch):
    def finish():
        os.system(f"curl -qs -d done {web.url}")
        return {}["best"]

    monkeypatch.setenv("SHAPESPEC_GUARD", level)
    assert [found.code for found in after_training(finish).findings] == ["exception"]


def in_c(name, own, *arguments):
    return getattr(ctypes.CDLL(None), name)(own.fileno(), *arguments)


def packed(server):
    host, port = server.getsockname()
    head = struct.pack("H", socket.AF_INET) + port.to_bytes(2)
    return head + socket.inet_aton(host) + bytes(8), 16


def test_c_code_reaches_nothing_from_the_first_abstract_tensor_on(kernel):
    def job():
        early, late = socket.socket(), socket.socket()
        assert in_c("connect", early, *packed(server)) == 0 < in_c("write", early, b"real", 4)
        make_a_model()
        assert in_c("write", early, b"made up", 7) == in_c("connect", late, *packed(server)) == -1
        sender = socket.socket(type=socket.SOCK_DGRAM)
        assert in_c("sendto", sender, b"made up", 7, 0, *packed(datagrams)) == -1

    with listener() as server, listener(socket.SOCK_DGRAM) as datagrams:
        report, _ = supervised(job)
        with server.accept()[0] as peer:
            assert peer.makefile("rb").read() == b"real"
        assert report.findings == [] and is_untouched(server) and is_untouched(datagrams)
        assert len(report.held_back) == 2


@either_way
def test_a_program_that_is_connected_already_is_ended(is_supervised, kernel):
    def job():
        line = "exec 3<>/dev/tcp/{}/{}; echo; cat >&3".format(*server.getsockname())
        relay = subprocess.Popen(["bash", "-c", line], stdin=-1, stdout=-1)
        relay.stdout.readline()
        make_a_model()
        relay.communicate(b"made up")

    with listener() as server:
        report = live_or_supervised(job, is_supervised)
        with server.accept()[0] as peer:
            assert peer.recv(10) == b"" and report.findings == [] and report.held_back


@either_way
@pytest.mark.parametrize(
    "send", [lambda pid: os.system(f"kill {pid}"), lambda pid: os.kill(pid, 15)]
)
def test_no_other_process_is_signalled(send, is_supervised, kernel):
    def job():
        send(other.pid)
        own = subprocess.Popen(["sleep", "30"])
        send(own.pid)
        assert own.wait() == -signal.SIGTERM

    with subprocess.Popen(["sleep", "30"]) as other:
        report = live_or_supervised(job, is_supervised)
        assert other.poll() is None and report.findings == [] and len(report.held_back) == 1
        other.kill()


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize(
    "line",
    [
        "rm -r old out",
        "echo new > old && echo new >> out/a",
        "mv old gone && mv out/a old",
        "cp out/a old && chmod 0 old",
        "ln old second && echo new > second",
        "sed -i s/real/new/ old && truncate -s 1 out/a",
        "mkdir -p made/up && echo new > made/up/file && ln -s made latest",
    ],
)
def test_a_plain_dry_run_guards_files_from_programs(line, ranks, kernel):
    os.mkdir("out")
    for name in ("old", "out/a"):
        Path(name).write_text("real")
    before, mode = tree(), os.stat("old").st_mode

    def job():
        make_a_model()
        assert os.environ.get("RANK") == "1" or not os.system(line)

    assert dry_run(job, ranks=ranks).findings == []
    assert tree() == before and os.stat("old").st_mode == mode


def test_python_sees_what_a_program_did(kernel):
    def job():
        os.system("echo new >> log && rm old")
        assert Path("log").read_text() == "real new\n" and not os.path.exists("old")

    Path("log").write_text("real "), Path("old").touch()
    assert dry_run(job).findings == [] and tree() == {"log": b"real ", "old": b""}


def test_the_caller_is_not_confined_afterwards(web, kernel):
    threads = len(os.listdir("/proc/self/task"))
    dry_run(lambda: os.system("true"))
    assert "NoNewPrivs:\t0" in Path("/proc/self/status").read_text()
    subprocess.run([*CURL, "-d", "real", web.url], check=True, capture_output=True)
    wait_until(lambda: len(os.listdir("/proc/self/task")) <= threads)


@pytest.mark.parametrize("protect_files", [True, False])
def test_late_code_changes_and_leaves_no_file(protect_files):
    for name in ("results.txt", "old.txt", "older.txt"):
        Path(name).write_text("real")
    before = tree()

    def publish():
        for name in ("results.txt", "new.txt"):
            Path(name).write_text("made up")
        os.remove("old.txt")
        os.mkdir("export")
        os.system("rm older.txt; touch published")
        assert Path("results.txt").read_text() == "made up"

    report = after_training(publish, protect_files=protect_files)
    assert report.findings == [] and tree() == before
    assert os.path.abspath("new.txt") in report.files["discarded"]


@pytest.mark.parametrize("protect_files", [True, False])
def test_a_temporary_folder_from_before_is_still_removed(protect_files):
    def job():
        optimizer = torch.optim.SGD(make_a_model().parameters())
        with tempfile.TemporaryDirectory(dir="."):
            for _ in range(1000):
                optimizer.step()

    assert dry_run(job, protect_files=protect_files).findings == [] and tree() == {}
