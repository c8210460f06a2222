import pytest

from shapespec.core.errors import UsageError
from shapespec.report.settings import Loader, Script, load_settings

FULL = """\
[tool.shapespec]
ignore = ["Recompile"]
stubs = ["flash_attn", "apex.optimizers"]
paths = "src"
exclude = ["légacy"]
lock = "ci/batches.lock"
loaders = { train = "data.py:make", all = { target = "pkg.data:loader", full = true } }
given = { D = 8, Model = { layers = 2 } }

[tool.shapespec.scripts]
small = "python -m pkg.train --name 'a b'"
big = { target = "train.py:main", args = ["--batch", 8], steps = 3, ranks = 2 }
"""


def settings_of(folder, text, encoding="utf-8", newline=None):
    (folder / "pyproject.toml").write_text(text, encoding, newline=newline)
    return load_settings(folder)


@pytest.mark.parametrize("saved", [("utf-8", None), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")])
def test_every_key(tmp_path, saved):
    settings = settings_of(tmp_path, FULL, *saved)
    assert (settings.ignore, settings.stubs) == (("recompile",), ("flash_attn", "apex.optimizers"))
    assert (settings.paths, settings.exclude) == (("src",), ("légacy",))
    assert (settings.lock, settings.given) == ("ci/batches.lock", {"D": 8, "Model": {"layers": 2}})
    assert settings.loaders == (
        Loader("train", "data.py:make"),
        Loader("all", "pkg.data:loader", True),
    )
    assert settings.scripts == (
        Script("small", "-m pkg.train", ("--name", "a b")),
        Script("big", "train.py:main", ("--batch", "8"), 3, 2),
    )


def test_pipelines_as_lists(tmp_path):
    text = '[tool.shapespec]\nloaders = ["a:b"]\n[[tool.shapespec.scripts]]\ntarget = "t.py"'
    settings = settings_of(tmp_path, text)
    assert (settings.loaders, settings.scripts) == (
        (Loader("a:b", "a:b"),),
        (Script("t.py", "t.py"),),
    )


def test_the_nearest_file_counts(tmp_path):
    (tmp_path / "a" / "b").mkdir(parents=True)
    settings_of(tmp_path, FULL)
    assert load_settings(tmp_path / "a" / "b").root == tmp_path
    assert settings_of(tmp_path / "a", "").ignore == ()


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("loader = []", "unknown key 'loader'; did you mean 'loaders'"),
        ("IGNORE = []", "did you mean 'ignore'"),
        ("zzz = 1", "the keys are allow-hosts, data, exclude, given"),
        ("scripts.a = { target = 't.py', step = 2 }", "scripts.a has .* did you mean 'steps'"),
        ("scripts.a = { steps = 2 }", "scripts.a.target needs a value"),
        ("scripts.a = { target = 't.py', steps = true }", "whole number"),
        ("scripts.a = { target = 't.py', ranks = 0 }", "at least 1"),
        ("scripts.a = '-m'", "must look like"),
        ('scripts.a = "t.py \'x"', "can't be split"),
        ("loaders = ['a:b', 'a:b']", "twice"),
        ("loaders.a = 'data.py'", "file.py:name"),
        ("loaders = 3", "must be a table"),
        ("ignore = ['recompiles']", "did you mean 'recompile'"),
        ("ignore = ['contract']", "only warnings"),
        ("ignore = [1]", "list of strings"),
        ("stubs = ['flash-attn']", "module's name"),
        ("lock = ''", "needs a value"),
        ("given = 3", "must be a table"),
        ("paths = [", "can't read"),
        ("paths = " + "[" * 5000, "can't read"),
        ("[tool]\nshapespec = 3", "can't read"),
    ],
    ids=lambda value: value[:20],
)
def test_a_mistake_is_named(tmp_path, line, words):
    with pytest.raises(UsageError, match=words):
        settings_of(tmp_path, f"[tool.shapespec]\n{line}")


def test_a_misspelt_table_and_a_wrong_encoding(tmp_path):
    with pytest.raises(UsageError, match="did you mean 'shapespec'"):
        settings_of(tmp_path, "[tool.ShapeSpec]")
    with pytest.raises(UsageError, match="save it as UTF-8"):
        settings_of(tmp_path, FULL, "cp1252")
