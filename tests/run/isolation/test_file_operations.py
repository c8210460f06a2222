"""Under the guard a job sees what it would really see, and old files stay as they were."""

import atexit
import bz2
import ctypes
import io
import json
import logging
import os
import sqlite3
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

import numpy as np
import pandas
import pyarrow.feather
import pytest
import tokenizers
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

from shapespec import dry_run
from tests.run.isolation.running import LEVELS, make_a_model, supervised, tree

PYTHON = {
    "write": "Path({a}).write_text('new')",
    "append": "with open({a}, 'a') as file: file.write('more')",
    "edit": "with open({a}, 'r+b') as file: file.write(b'X')",
    "exclusive": "open({a}, 'x').close()",
    "empty": "os.close(os.open({a}, os.O_WRONLY | os.O_TRUNC))",
    "truncate": "os.truncate({a}, 2)",
    "remove": "os.remove({a})",
    "remove all": "shutil.rmtree({a})",
    "mkdir": "os.mkdir({a})",
    "rmdir": "os.rmdir({a})",
    "rename": "os.replace({a}, {b})",
    "copy": "shutil.copy2({a}, {b})",
    "symlink": "os.symlink('notes', {a})",
}
SHELL = {
    "write": "printf new > {a}",
    "append": "printf more >> {a}",
    "edit": "printf X | dd of={a} conv=notrunc",
    "exclusive": "(set -C; : > {a})",
    "empty": "cp /dev/null {a}",
    "truncate": "dd if=/dev/null of={a} bs=1 seek=2",
    "remove": "rm {a}",
    "remove all": "rm -r {a}",
    "mkdir": "mkdir {a}",
    "rmdir": "rmdir {a}",
    "rename": "mv {a} {b}",
    "copy": "cp {a} {b}",
    "symlink": "ln -s notes {a}",
}
PATHS = ["log", "log.1", "out", "out/best", "out/new", "empty", "latest", "current"]
PATHS += ["current/best", "made", "made/best"]

paths = st.sampled_from(PATHS)
operations = st.lists(
    st.tuples(st.sampled_from(list(PYTHON)), paths, paths), min_size=1, max_size=8
)


def turns(*actors):
    return st.lists(st.tuples(st.sampled_from(actors), operations), min_size=1, max_size=3)


def populate(folder):
    (folder / "out").mkdir(parents=True)
    (folder / "empty").mkdir()
    (folder / "log").write_text("old log")
    (folder / "out" / "best").write_text("old checkpoint")
    (folder / "notes").write_text("old notes")
    (folder / "latest").symlink_to("notes")
    (folder / "current").symlink_to("out")
    return folder


def play(folder, turns):
    """Which operations failed, and what the job sees in the end."""
    os.chdir(folder)
    failures = []
    for actor, steps in turns:
        if actor == "shell":
            for name, a, b in steps:
                done = subprocess.run(SHELL[name].format(a=a, b=b), shell=True, capture_output=True)
                failures.append(bool(done.returncode))
            continue
        source = "import json, os, shutil\nfrom pathlib import Path\nfailed = []\n"
        for index, (name, a, b) in enumerate(steps):
            line = PYTHON[name].format(a=repr(a), b=repr(b))
            source += f"try:\n    {line}\nexcept OSError:\n    failed.append({index})\n"
        if actor == "child":
            child = [sys.executable, "-c", source + "print(json.dumps(failed))"]
            failures.append(json.loads(subprocess.check_output(child)))
        else:
            exec(source, variables := {})
            failures.append(variables["failed"])
    return failures, tree()


def compare(tmp_path_factory, turns, run, level):
    real, guarded = (populate(tmp_path_factory.mktemp(name)) for name in ("real", "guarded"))
    before, start = tree(guarded), os.getcwd()
    try:
        expected = play(real, turns)
    finally:
        os.chdir(start)
    report, seen = run(lambda: make_a_model() and play(guarded, turns))
    assert report.status == "ok" and report.guard["level"] == level.split()[0], str(report)
    after = tree(guarded)
    if "overlay" in level or all(actor != "shell" for actor, _ in turns):
        assert seen == expected
        assert after == before and report.files["kept"] == []
        return
    assert report.guard["programs"] or report.held_back
    assert {name: after[name] for name in ("log", "notes", "latest", "current")} == {
        name: before[name] for name in ("log", "notes", "latest", "current")
    }
    assert after["out"]["best"] == before["out"]["best"] and "empty" in after
    assert level == "landlock" or after == before


@settings(max_examples=200)
@given(turns=turns("python", "python", "python", "shell"))
@example(turns=[("python", [("rename", "out/best", "log"), ("edit", "log", "log")])])
@example(turns=[("shell", [("rename", "out/best", "log"), ("write", "log", "log")])])
def test_operations_in_a_live_process(tmp_path_factory, turns):
    def run(job):
        seen = []
        return dry_run(lambda: seen.append(job()), protect_files=True), *seen

    compare(tmp_path_factory, turns, run, "python")


@settings(max_examples=20)
@given(turns=turns("python", "python", "shell"))
def test_operations_of_python_and_a_shell(tmp_path_factory, level, turns):
    compare(tmp_path_factory, turns, lambda job: supervised(job, level), level)


@settings(max_examples=4)
@given(first=operations, second=operations, more=turns("python", "child", "shell"))
def test_operations_of_a_child(tmp_path_factory, level, first, second, more):
    turns = [("python", first), ("child", second), more[0]]
    compare(tmp_path_factory, turns, lambda job: supervised(job, level), level)


@pytest.mark.parametrize(
    "write",
    [
        lambda path: np.save(path, np.ones(2)),
        lambda path: np.ones(2).tofile(path),
        lambda path: np.memmap(path, mode="r+").fill(0),
        lambda path: np.savetxt(path, np.ones(2)),
        lambda path: bz2.open(path, "wb").close(),
        lambda path: io.FileIO(path, "w").close(),
        lambda path: pandas.DataFrame({"a": [1]}).to_parquet(path),
        lambda path: pyarrow.feather.write_feather(pyarrow.table({"a": [1]}), str(path)),
        lambda path: tokenizers.Tokenizer(tokenizers.models.BPE()).save(str(path)),
        lambda path: atexit.register(path.write_text, "at exit"),
        lambda path: threading.Timer(0.2, path.write_text, ["later"]).start(),
        lambda path: torch.save([1], path),
        lambda path: logging.FileHandler(path, "w").close(),
        lambda path: sqlite3.connect(path).close(),
        lambda path: (os.link(path, "second"), Path("second").write_text("new"), os.remove(path)),
    ],
)
def test_libraries_are_guarded_too(write, project):
    old = project / "old.npy"
    old.write_bytes(b"precious")
    report = dry_run(lambda: write(old), protect_files=True)
    assert report.status == "ok" and tree() == {"old.npy": b"precious"}
    assert any("old.npy was kept" in text for text in report.assumptions)


@pytest.mark.parametrize("name", ["runs.db", "file:runs.db?mode=rwc", "file:{}/r%75ns.db"])
@pytest.mark.parametrize("journal", ["delete", "wal"])
def test_an_old_database_keeps_its_rows(level, name, journal, project):
    def insert():
        database = sqlite3.connect(name.format(project), uri=True)
        database.execute(f"pragma journal_mode={journal}")
        database.execute("create table if not exists runs(x)")
        database.execute("insert into runs values(1)")
        database.commit()
        (count,) = database.execute("select count(*) from runs").fetchone()
        database.close()
        return count

    assert supervised(lambda: make_a_model() and insert(), level)[1] == 1 and tree() == {}
    assert insert() == 1
    assert supervised(insert, level)[1] == 2
    assert insert() == 2


def test_a_shell_can_remove_nothing_or_is_named(level):
    populate(Path())
    before = tree()
    report, _ = supervised(lambda: os.system("rm -rf out 2> /dev/null"), level)
    if level == "python":
        assert report.guard["programs"] == ["rm -rf out 2> /dev/null"]
        assert "ran unguarded" in report.to_text(verbose=True) and "rm -rf out" in report.to_text(
            verbose=True
        )
    else:
        assert tree() == before


@pytest.mark.parametrize("level", LEVELS[:-1], indirect=True)
def test_the_kernel_stops_c_code(level):
    Path("old").write_text("precious")
    libc = ctypes.CDLL(None)
    supervised(lambda: (libc.truncate(b"old", 0), libc.unlink(b"old")), level)
    assert tree() == {"old": b"precious"}


def test_a_write_that_can_t_be_diverted_is_no_fault(level):
    Path("old").write_text("precious")
    remove = os.remove  # as a module imported before the run has it
    report, _ = supervised(lambda: remove("old"), level)
    assert report.status == ("ok" if "overlay" in level else "inconclusive")
    assert tree() == {"old": b"precious"}


def test_a_program_that_landlock_stops_is_no_fault():
    report, _ = supervised(lambda: subprocess.run(["touch", "new"], check=True), "landlock")
    assert report.status == "inconclusive" and "file guard" in report.findings[0].message


def test_temporary_files_are_harmless(level):
    def job():
        for folder in (None, "."):
            with (
                tempfile.NamedTemporaryFile(dir=folder) as file,
                tempfile.TemporaryFile(dir=folder),
            ):
                file.write(b"x")
                file.flush()
                assert subprocess.check_output(["cat", file.name]) == b"x"
        with tempfile.TemporaryDirectory() as folder:
            subprocess.run(["touch", f"{folder}/made", os.devnull], check=False)
            assert os.listdir(folder) == ["made"]

    report, _ = supervised(job, level)
    assert report.status == "ok" and tree() == {}, str(report)
    assert report.files == {"kept": [], "discarded": []}


def test_an_old_folder_can_be_renamed_to_another_top_folder(level, tmp_path):
    populate(Path())

    def job():
        os.rename("out", tmp_path / "archive")
        os.chdir(tmp_path / "archive")
        return os.listdir(), Path("best").read_text()

    assert supervised(job, level)[1] == (["best"], "old checkpoint")
    assert not (tmp_path / "archive").exists() and Path("out/best").exists()
