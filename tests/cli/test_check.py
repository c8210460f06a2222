import json
import subprocess
import sys

import pytest

from shapespec.cli.main import main
from tests.static.projects import marked_line, module, write

SOURCE = """
    print("noise")
    def scores(x: Annotated[Array, Spec("float[B, 1]")]) -> Annotated[Array, Spec("float[B]")]:
        return x.squeeze({})  # FAULT
"""


@pytest.fixture
def project(tmp_path, monkeypatch):
    write(tmp_path, {"pyproject.toml": "", "bad.py": module(SOURCE.format(""))})
    write(tmp_path, {"good.py": module(SOURCE.format("1")), "empty.py": ""})
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.mark.parametrize(
    ("args", "status"),
    [(["good.py"], 0), (["good.py", "bad.py"], 1), ([], 1), (["gone.py"], 2), (["empty.py"], 3)],
)
def test_exit_status(project, args, status):
    assert main(["check", *args]) == status


def test_the_text(project, capsys):
    main(["check"])
    lines = capsys.readouterr().out.splitlines()
    assert lines[0].startswith("error[contract]: scores() fails at B=1: ")
    assert f"  --> bad.py:{marked_line(project / 'bad.py')}" in lines
    assert lines[-1] == "failed: 1 checked, 1 failed, 0 skipped; 100% of 2 functions got a verdict"


def test_json_on_stdout_is_not_mixed_with_what_the_code_prints(project):
    command = [sys.executable, "-m", "shapespec", "check", "--json", "-"]
    data = json.loads(subprocess.run(command, capture_output=True, timeout=120).stdout)
    assert (data["status"], data["checked"], data["failed"], data["skipped"]) == ("failed", 1, 1, 0)
    assert [check["status"] for check in data["checks"]] == ["failed", "checked"]


def test_github_annotations(project, capsys):
    main(["check", "--format", "github"])
    line = marked_line(project / "bad.py")
    assert capsys.readouterr().out.startswith(f"::error file=bad.py,line={line},title=shapespec")


def test_an_unknown_key_in_the_configuration(project, capsys):
    write(project, {"pyproject.toml": "[tool.shapespec]\nloader = []"})
    assert main(["check"]) == 2
    assert "did you mean 'loaders'?" in capsys.readouterr().err


def test_a_project_elsewhere_brings_its_own_settings(project):
    write(
        project, {"sub/pyproject.toml": "", "pyproject.toml": "[tool.shapespec]\nexclude='bad.py'"}
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(project / "sub")
        assert main(["check", str(project)]) == 0


@pytest.mark.parametrize("name", ["shapespec.lock", "pyproject.toml"])
def test_the_report_is_never_written_over_the_lock_or_the_settings(project, name):
    files = {
        "shapespec.lock": '{"version": 1, "batches": {}}',
        "pyproject.toml": "[tool.shapespec]",
    }
    write(project, files)
    assert main(["check", "good.py", "--json", name]) == 2
    assert (project / name).read_text() == files[name]
