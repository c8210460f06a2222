import re
import subprocess
import sys
from pathlib import Path

import pytest

from shapespec.cli.main import main
from shapespec.report.codes import CODES

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def python_blocks(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("page", list(filter(python_blocks, PAGES)), ids=lambda page: page.name)
def test_the_examples_of_a_page_run(page, tmp_path):
    (tmp_path / "page.py").write_text("\n".join(python_blocks(page)))
    done = subprocess.run([sys.executable, "page.py"], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_links_lead_somewhere():
    links = [
        page.parent / target.partition("#")[0]
        for page in PAGES
        for target in re.findall(r"\]\((?!https?:)([\w./#-]+)\)", page.read_text())
    ]
    assert [link for link in links if not link.exists()] == []
    assert set(PAGES[1:]) <= {link.resolve() for link in links}


def test_every_code_is_explained():
    listed = re.findall(r"^\| `([a-z-]+)` \|", (ROOT / "docs" / "codes.md").read_text(), re.M)
    assert sorted(listed) == sorted(CODES)


def test_the_readme_shows_a_real_report(capsys, monkeypatch):
    monkeypatch.chdir(ROOT)
    clean, faulty = re.findall(r"```text\n(.*?)```", PAGES[0].read_text(), re.DOTALL)[:2]
    main(["run", "docs/examples/train_gpt.py"])
    printed = capsys.readouterr().out
    assert printed.endswith(clean) and len(printed.splitlines()) <= 15
    main(["run", "docs/examples/train_gpt.py", "--", "--fault"])
    assert faulty in capsys.readouterr().out


@pytest.mark.parametrize("name", ["contracts", "contracts_torch", "token_pipeline"])
def test_the_examples_that_need_no_gpu_run_for_real(name, tmp_path):
    example = ROOT / "docs" / "examples" / f"{name}.py"
    done = subprocess.run([sys.executable, example], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_the_tutorial_can_be_followed(tmp_path):
    page = (ROOT / "docs" / "tutorial.md").read_text()
    blocks = dict(re.findall(r"^```(\w+)\n(.*?)^```", page, re.DOTALL | re.MULTILINE))

    def shapespec(*words):
        command = [sys.executable, "-m", "shapespec", *words]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)

    (script := tmp_path / "train.py").write_text(blocks["py"])
    report = shapespec("run", "train.py").stdout
    assert [line for line in blocks["text"].splitlines() if line not in report] == [], report
    for old, new in re.findall(r"^-(.*)\n\+(.*)", blocks["diff"], re.MULTILINE):
        script.write_text(script.read_text().replace(old, new))
    assert "error[out-of-memory]" in shapespec("run", "train.py", "--max-memory", "16GiB").stdout
    (tmp_path / "pyproject.toml").write_text(blocks["toml"])
    assert shapespec("check", "--update").returncode == 0
    assert shapespec("check", "--strict", "--format", "github").returncode == 0
