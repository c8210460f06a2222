import os

import pytest

from shapespec.core.errors import UsageError
from shapespec.static.lock import line_of, read_lock, write_lock

BATCHES = {"loader b": {"y": "int64[4]", "x": "float32[4, 3]"}, "loader é": {}}
TEXT = """\
{
  "version": 1,
  "batches": {
    "loader b": {
      "x": "float32[4, 3]",
      "y": "int64[4]"
    },
    "loader é": {}
  }
}
"""


@pytest.fixture
def file(tmp_path):
    return tmp_path / "shapespec.lock"


def test_the_format(file):
    assert read_lock(file) == {}
    write_lock(file, BATCHES)
    assert file.read_bytes() == TEXT.encode()
    assert (read_lock(file), line_of(file, "loader é")) == (BATCHES, 8)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_lock_saved_on_windows(file, encoding):
    file.write_text(TEXT, encoding, newline="\r\n")
    assert read_lock(file) == BATCHES


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", "damaged"),
        (TEXT[:50], "damaged"),
        ("<<<<<<< HEAD\n" + TEXT, "merge conflict"),
        ("[]", "version"),
        ("[" * 100_000, "damaged"),
        (TEXT.replace("1,", "true,"), "version"),
        (TEXT.replace("1,", '2, "new": 0,'), "newer"),
        (TEXT.replace("batches", "batch"), "unknown key 'batch'"),
        (TEXT.replace('"int64[4]"', "4"), "'loader b' is not a table of specs"),
        (TEXT.replace('"y"', '"x"'), "'x' twice"),
        (" " * (5 << 20), "larger than"),
    ],
    ids=lambda value: value[:12],
)
def test_a_damaged_or_newer_lock(file, text, words):
    file.write_text(text, "utf-8")
    with pytest.raises(UsageError, match=words):
        read_lock(file)


def test_a_failed_write_leaves_the_old_lock(file, monkeypatch):
    def full_disk(_):
        raise OSError(28, "No space left on device")

    write_lock(file, BATCHES)
    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(UsageError, match="No space"):
        write_lock(file, {})
    assert (list(file.parent.iterdir()), read_lock(file)) == ([file], BATCHES)


def test_a_link_and_its_mode_are_kept(file):
    real = file.with_name("real.lock")
    real.touch(0o640)
    file.symlink_to(real)
    write_lock(file, BATCHES)
    assert (file.is_symlink(), real.stat().st_mode & 0o777, read_lock(real)) == (
        True,
        0o640,
        BATCHES,
    )
