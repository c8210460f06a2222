"""Late code publishes nothing. The servers and programs here are the tests' own."""

import os
import socket
import subprocess
import tempfile
import urllib.request

import pytest
import torch

from shapespec import dry_run


def after_training(action):
    def job():
        optimizer = torch.optim.SGD(torch.nn.Linear(2, 2).parameters())
        for _ in range(1000):
            optimizer.step()
        action()

    return dry_run(job)


@pytest.fixture
def server():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setblocking(False)
        yield listener


def test_a_plain_dry_run_changes_and_leaves_no_file(tmp_path):
    for name in ("results.txt", "old.txt"):
        (tmp_path / name).write_text("real")

    def publish():
        for name in ("results.txt", "new.txt"):
            with open(name, "w") as file:
                file.write("made up")
        os.remove("old.txt")
        os.mkdir("export")
        assert (tmp_path / "results.txt").read_text() == "made up"

    report = after_training(publish)
    assert report.findings == [] and report.unreached == []
    assert {p.name: p.read_text() for p in tmp_path.iterdir()} == dict.fromkeys(
        ["results.txt", "old.txt"], "real"
    )
    assert str(tmp_path / "new.txt") in report.files["discarded"]


def test_a_temporary_folder_from_before_is_still_removed(tmp_path):
    def job():
        optimizer = torch.optim.SGD(torch.nn.Linear(2, 2).parameters())
        with tempfile.TemporaryDirectory(dir=tmp_path):
            for _ in range(1000):
                optimizer.step()

    assert dry_run(job).findings == [] and list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    "start",
    [
        lambda: os.system("touch published"),
        lambda: subprocess.run(["touch", "published"], check=True),
        lambda: os.waitpid(os.posix_spawnp("touch", ["touch", "published"], os.environ), 0),
        lambda: subprocess.check_output(["sh", "-c", "touch published"]),
    ],
)
def test_a_program_is_listed_and_not_started(tmp_path, start):
    report = after_training(start)
    assert report.findings == [] and not (tmp_path / "published").exists()
    assert ["touch published" in each["what"] for each in report.held_back] == [True]
    assert "held back:" in str(report) and report.summary.startswith("ran to the end")


def test_what_a_program_would_have_printed_causes_no_finding():
    def count():
        text = subprocess.check_output(["echo", "3"])
        return int(text)

    assert after_training(count).findings == []


@pytest.mark.parametrize(
    "connect",
    [socket.create_connection, lambda to: urllib.request.urlopen(f"http://{to[0]}:{to[1]}/")],
)
def test_a_connection_is_listed_and_not_opened(server, connect, monkeypatch):
    monkeypatch.setenv("no_proxy", "*")
    report = after_training(lambda: connect(server.getsockname()))
    assert report.findings == [] and report.held_back[0]["what"].startswith("a connection to 127.")
    with pytest.raises(BlockingIOError):
        server.accept()


def test_a_connection_from_before_carries_nothing(server):
    with socket.create_connection(server.getsockname()) as client, server.accept()[0] as peer:
        assert after_training(lambda: client.sendall(b"done")).held_back
        client.sendall(b"!")
        assert peer.recv(10) == b"!"


def test_a_fault_after_a_program_is_still_found():
    def finish():
        os.system("touch published")
        torch.ones(2).cuda() + torch.ones(2)

    assert [found.code for found in after_training(finish).findings] == ["device-mismatch"]
