"""`shapespec run notebook.ipynb`."""

import html
import json
import os
import re
from pathlib import Path

import pytest

from shapespec.cli.main import main
from shapespec.report.findings import Finding, Report
from shapespec.report.html import page
from shapespec.run.driver.scripts import run_script

MODEL = """import torch
model = torch.nn.Linear(4, 2).cuda()
optimizer = torch.optim.SGD(model.parameters())"""
TRAINING = """for step in range(500_000):
    model(torch.ones(3, 4).cuda()).sum().backward()
    optimizer.step()
    optimizer.zero_grad()
    if step == 400_000:
        %time model(torch.ones(3, 5).cuda())"""


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def notebook(*sources, name="job.ipynb"):
    """Its first cell is text, so the first source is cell 2."""
    cells = [{"cell_type": "code", "source": text.splitlines(True)} for text in sources]
    cells.insert(0, {"cell_type": "markdown", "source": ["# Title\n", "text"]})
    Path(name).write_text(json.dumps({"cells": cells, "nbformat": 4}, indent=1))
    return name


def test_a_late_fault_names_its_cell_and_line_in_every_form(capsys):
    name = notebook(MODEL, f"%%time\n{TRAINING}", "print(model(1))\nprint(2)")
    assert main(["run", name, "--json", "r.json", "--html", "r.html", "--format", "github"]) == 1
    text, data = capsys.readouterr().out, json.loads(Path("r.json").read_text())
    assert "--> job.ipynb:cell 3:7\n   |     %time model(torch.ones(3, 5).cuda())" in text
    (finding,) = data["findings"]
    assert (finding["code"], finding["cell"], finding["line"]) == ("shape-mismatch", 3, 7)
    assert "400,00" in finding["message"]
    assert [data["unreached"][-1][key] for key in ("cell", "line", "end_line")] == [4, 1, 2]
    annotation = re.search(r"::error file=job.ipynb,line=(\d+),.*in cell 3, line 7", text)
    assert "%time model" in Path(name).read_text().splitlines()[int(annotation[1]) - 1]
    shown = Path("r.html").read_text()
    assert "job.ipynb:cell 3:7" in shown and 'marked"><span class="number">7</span><span> ' in shown


def test_callers_are_named_by_their_cells_and_await_works():
    source = "import asyncio\nawait asyncio.sleep(0)\n"
    (finding,) = run_script(notebook("def f():\n    1 / 0", f"{source}f()")).findings
    assert "job.ipynb:cell 2:2" in str(finding) and "called from job.ipynb:cell 3:3" in str(finding)


def test_late_code_is_reached_beside_an_await():
    report = run_script(notebook(MODEL, "import asyncio\nawait asyncio.sleep(0)", TRAINING))
    assert [finding.code for finding in report.findings] == ["shape-mismatch"]


def test_magics_do_what_they_do_in_jupyter():
    os.makedirs("notebooks/sub dir")
    cells = (
        "%load_ext autoreload\n%matplotlib inline\nimport os\nos.path?\nassert os.listdir()[0]",
        "from __future__ import annotations\ndef f(x: Undefined): ...",
        "  name = 'sub dir'\n  %cd {name}\n  assert os.getcwd().endswith('notebooks/sub dir')",
        "%env A=1 2\n%env B 3\nb = %env B\nassert (os.environ['A'], b) == ('1 2', '3')",
        "\n%%writefile helper.py\nvalue = 7",
        "%%writefile -a helper.py\nother = value + 1",
        "import helper\n%run helper.py\nassert helper.other == other == 8",
        "n = 2\nsaid = !echo {n + 1} $n '$n' $B \\\n  {{x}}\nassert said == ['3 2 $n 3 {x}'], said",
        "for i in range(2):\n    !echo {i} >> log; false\nassert _exit_code == 1",
        "%%bash\nif true; then\n  echo 2 >> log\nfi",
        "%%capture out\nx = %time open('log').read()\n%timeit -n 1 -r1 y = 3\ndisplay(x)",
        "assert (x, y) == ('0\\n1\\n2\\n', 3)\nout.show()",
        "text = '''\n%cd /\n!ls\n'''\nz = (7\n% 4)\nz = z \\\n%2\nassert (len(text), z) == (11, 1)",
        "%%html\n<b>it's</b>",
        "%%sql\nselect 1",
        "cd ..",
        "assert os.getcwd().endswith('notebooks') and __name__ == '__main__'",
    )
    report = run_script(notebook(*cells, name="notebooks/job.ipynb"))
    assert report.findings == []
    assert [line for line in report.assumptions if "was not run" in line] == [
        f"{os.path.abspath('notebooks/job.ipynb')}:cell 16:1: %%sql was not run"
    ]


def test_nothing_is_installed(monkeypatch):
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    os.mkdir("bin")
    for name in ("pip", "pip3", "conda", "apt-get", "uv", "sudo", "python3.1"):
        Path("bin", name).write_text("#!/bin/sh\necho $0 >> ran\n")
        Path("bin", name).chmod(0o755)
    cells = (
        "import os\nos.environ['PATH'] = os.path.abspath('bin') + ':/bin:/usr/bin'",
        "!bin/pip install -q x\n%pip install x\n!bin/python3.1 -m pip -q install x",
        "pip install x",
        "!cd . && uv pip install x; sudo apt-get -y install x\n%conda install x",
        "%%bash\nset -e\npip3 uninstall -y x\nconda env create -f x\nbin/pip list",
        "assert open('ran').read().split() == ['bin/pip']\nimport not_here",
    )
    report = run_script(notebook(*cells))
    (finding,) = report.findings
    assert report.status == "inconclusive" and "installs nothing" in finding.message


def test_a_script_that_a_cell_starts_is_dry_run():
    write = "%%writefile train.py\nimport sys\nint(sys.argv[1])"
    (finding,) = run_script(notebook(write, "!python train.py x")).findings
    assert (os.path.basename(finding.file), finding.line) == ("train.py", 2)


def test_a_shell_cell_that_fails_is_a_fault():
    assert run_script(notebook("%%bash\nexit 2")).status == "failed"


def test_a_notebook_as_other_programs_save_it():
    cells = [{"cell_type": "code", "source": "x = 1\r\n%time 1 / 0\r\n"}]
    cells.insert(0, {"cell_type": "code", "source": "y", "metadata": {"tags": ["skip-execution"]}})
    Path("JOB.IPYNB").write_text(json.dumps({"cells": cells}), encoding="utf-8-sig")
    (finding,) = run_script("JOB.IPYNB").to_dict()["findings"]
    assert (finding["cell"], finding["line"]) == (2, 2)


def test_a_notebook_without_code_is_inconclusive():
    assert run_script(notebook("# nothing")).status == "inconclusive"


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ("", "not a notebook that can be read"),
        ("[]", "no list of cells"),
        ('{"cells": [{"cell_type": "code", "source": [1]}]}', "cell 1 has no type or no source"),
        ('{"cells": [], "metadata": {"kernelspec": {"language": "R"}}}', "its kernel runs R"),
        ('{"cells": [{"cell_type": "code", "source": "1\\nif"}]}', "cell 1:2: syntax error"),
    ],
)
def test_bad_notebooks_are_refused(text, problem, capsys):
    Path("job.ipynb").write_text(text)
    assert main(["run", "job.ipynb"]) == 2
    assert problem in capsys.readouterr().err


def test_a_report_shows_in_a_frame_of_its_own():
    report = Report([Finding("error", "exception", '"></iframe><style>')])
    shown = report._repr_html_()
    (inner,) = re.fullmatch(r'<iframe [^<>]*srcdoc="([^"<>]*)"></iframe>', shown).groups()
    assert re.sub("<base .*?>", "", html.unescape(inner)) == page(report)
