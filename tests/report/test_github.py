import pytest

from shapespec import Finding
from shapespec.report.github import annotation


def test_a_finding_is_pinned_to_its_line(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    finding = Finding("error", "contract", "a\nb", str(tmp_path / "src/m.py"), 7, ("c",), "d")
    assert annotation(finding) == (
        "::error file=src/m.py,line=7,title=shapespec contract::a%0Ab%0Ac%0Ahelp: d"
    )


def test_a_finding_without_a_place():
    finding = Finding("warning", "nothing-checked", "none")
    assert annotation(finding) == "::warning title=shapespec nothing-checked::none"


def test_the_users_text_stays_text():
    text = "100%0A\r::stop-commands::x\x1b[2J ##[error]"
    line = annotation(Finding("error", "exception", text, "a,line=9::b\n.py", 1, (text,)))
    head, _, body = line.removeprefix("::").partition("::")
    assert head == "error file=a%2Cline=9%3A%3Ab\\n.py,line=1,title=shapespec exception"
    assert line.isprintable() and "##[" not in line
    assert body.startswith("100%250A%0A")


@pytest.mark.parametrize(
    ("checkouts", "has_workspace", "expected"),
    [
        (["."], True, "a/b/m.py"),
        ([], True, "a/b/m.py"),
        (["a"], True, "b/m.py"),
        ([".", "a"], True, "a/b/m.py"),
        (["a"], False, "b/m.py"),
    ],
)
def test_a_path_starts_at_the_checkout(checkouts, has_workspace, expected, tmp_path, monkeypatch):
    (tmp_path / "a/b/below").mkdir(parents=True)
    for folder in checkouts:
        (tmp_path / folder / ".git").mkdir()
    monkeypatch.chdir(tmp_path / "a/b/below")
    monkeypatch.setenv("GITHUB_WORKSPACE", str(tmp_path) * has_workspace)
    finding = Finding("error", "exception", "x", str(tmp_path / "a/b/m.py"), 1)
    assert annotation(finding).startswith(f"::error file={expected},")
