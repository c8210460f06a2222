"""Under the guard a script sees what it would really see, and old files stay as they were."""

import atexit
import bz2
import logging
import os
import shutil
import sqlite3
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pandas
import pytest
import tokenizers
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from shapespec import dry_run


def append(path):
    with open(path, "a") as file:
        file.write("more")


def edit_in_place(path):
    with open(path, "r+b") as file:
        file.write(b"X")


ACTIONS = {
    "write": lambda: Path("log").write_text("new"),
    "append": lambda: append("log"),
    "edit": lambda: edit_in_place("out/best"),
    "through a link": lambda: append("latest"),
    "exclusive": lambda: open("log", "x").close(),
    "descriptor": lambda: os.close(os.open("log", os.O_WRONLY | os.O_TRUNC)),
    "truncate": lambda: os.truncate("log", 2),
    "delete": lambda: os.remove("log"),
    "unlink": lambda: Path("out/best").unlink(),
    "rmtree": lambda: shutil.rmtree("out"),
    "rmdir": lambda: os.rmdir("empty"),
    "mkdir": lambda: os.mkdir("out"),
    "new file": lambda: Path("out/new").write_text("fresh"),
    "replace": lambda: os.replace("out/new", "out/best"),
    "rotate": lambda: os.rename("log", "log.1"),
    "append rotated": lambda: append("log.1"),
    "move folder": lambda: shutil.move("out", "archive"),
    "copy with metadata": lambda: shutil.copy2("log", "copied"),
    "relink": lambda: (os.remove("latest"), os.symlink("log", "latest")),
    "rename a folder's link": lambda: os.rename("current", "previous"),
    "write through it": lambda: Path("previous/best").write_text("new"),
    "copy": lambda: shutil.copy("log", "out/best"),
}


def populate(folder):
    (folder / "out").mkdir(parents=True)
    (folder / "empty").mkdir()
    (folder / "log").write_text("old log")
    (folder / "out" / "best").write_text("old checkpoint")
    (folder / "notes").write_text("old notes")
    (folder / "latest").symlink_to("notes")
    (folder / "current").symlink_to("out")


def contents(folder):
    seen = {}
    for name in os.listdir(folder):
        path = os.path.join(folder, name)
        if os.path.exists(path):
            seen[name] = contents(path) if os.path.isdir(path) else Path(path).read_text()
    return seen


def play(folder, names):
    os.chdir(folder)
    outcomes = []
    for name in names:
        try:
            ACTIONS[name]()
        except OSError:
            outcomes.append(name)
    return outcomes, contents(".")


@settings(max_examples=400)
@given(st.lists(st.sampled_from(list(ACTIONS)), max_size=6))
def test_the_script_sees_its_changes_and_nothing_is_lost(tmp_path_factory, names):
    real, guarded = tmp_path_factory.mktemp("real"), tmp_path_factory.mktemp("guarded")
    populate(real)
    populate(guarded)
    before, seen, start = contents(guarded), [], os.getcwd()
    report = dry_run(lambda: seen.append(play(guarded, names)), protect_files=True)
    try:
        assert seen == [play(real, names)], str(report)
    finally:
        os.chdir(start)
    after = contents(guarded)
    for folder in ("out", "current"):
        after[folder].pop("new", None)
    assert {name: after[name] for name in before} == before


@pytest.mark.parametrize(
    "write",
    [
        lambda path: np.save(path, np.ones(2)),
        lambda path: np.ones(2).tofile(path),
        lambda path: np.memmap(path, mode="r+").fill(0),
        lambda path: np.savetxt(path, np.ones(2)),
        lambda path: bz2.open(path, "wb").close(),
        lambda path: pandas.DataFrame({"a": [1]}).to_parquet(path),
        lambda path: tokenizers.Tokenizer(tokenizers.models.BPE()).save(str(path)),
        lambda path: atexit.register(path.write_text, "at exit"),
        lambda path: threading.Timer(0.2, path.write_text, ["later"]).start(),
        lambda path: torch.save([1], path),
        lambda path: logging.FileHandler(path, "w").close(),
        lambda path: sqlite3.connect(path).close(),
    ],
)
def test_libraries_are_guarded_too(write, tmp_path):
    old = tmp_path / "old.npy"
    old.write_bytes(b"precious")
    report = dry_run(lambda: write(old), protect_files=True)
    assert report.status == "ok" and old.read_bytes() == b"precious"
    assert any("old.npy was kept" in text for text in report.assumptions)


def test_new_files_locks_and_caches_are_real(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HOME", str(tmp_path / "cache"))
    (tmp_path / "cache").mkdir()
    for name in ("cache/index", "data.lock"):
        (tmp_path / name).write_text("old")

    def job():
        for name in ("cache/index", "result", "result"):
            (tmp_path / name).write_text("new")
        (tmp_path / "data.lock").unlink()

    assert dry_run(job, protect_files=True).assumptions == []
    assert contents(tmp_path) == {"cache": {"index": "new"}, "result": "new"}


def test_what_another_program_writes_in_a_new_folder_is_new(tmp_path):
    def job():
        (tmp_path / "new").mkdir()
        subprocess.run(
            [sys.executable, "-c", "open('made', 'w')"], cwd=tmp_path / "new", check=True
        )
        (tmp_path / "new" / "made").write_text("again")

    assert dry_run(job, protect_files=True).assumptions == []
    assert contents(tmp_path) == {"new": {"made": "again"}}
