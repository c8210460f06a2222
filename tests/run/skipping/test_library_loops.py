"""A loop that a library owns is followed without an integration, and a job resumes by a flag."""

import os
import sys
from pathlib import Path

import pytest

from shapespec.cli.main import main
from shapespec.run.driver.scripts import run_script

LIBRARY = {
    "__init__.py": "from looplib.runner import Runner\nfrom looplib.hooks import Every\n",
    "runner.py": """
class Epoch:
    def __init__(self, length):
        self.length = length
    def __iter__(self):
        self.left = self.length
        return self
    def __next__(self):
        if not self.left:
            raise StopIteration
        self.left -= 1

class Runner:
    def __init__(self, update, hooks):
        self.update, self.hooks, self.done = update, hooks, 0
    def run(self, epochs, length):
        for _ in range(epochs):
            for _ in Epoch(length):
                self.update()
                self.done += 1
                for hook in self.hooks:
                    hook.after_step(self)
""",
    "hooks.py": """
class Every:
    def __init__(self, period, action):
        self.period, self.action, self.calls = period, action, 0
    def after_step(self, runner):
        self.calls += 1
        if self.calls % self.period == 0:
            self.action()
""",
    "recipe.py": "import torch\ntorch.nn.Linear(4, 4).cuda()(torch.ones(3).cuda())\n",
    "generating.py": """
import importlib.util, os, tempfile
def made():
    path = os.path.join(tempfile.mkdtemp(), "made.py")
    with open(path, "w") as file:
        file.write("def join(a, b):\\n    return a + b\\n")
    spec = importlib.util.spec_from_file_location("made", path)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module.join
""",
}
MODEL = """import sys, torch
model = torch.nn.Linear(4, 4).cuda()
optimizer = torch.optim.SGD(model.parameters(), 0.1)
def update():
    optimizer.zero_grad()
    model(torch.ones(2, 4).cuda()).sum().backward()
    optimizer.step()
"""
RESUMING = """import os
os.makedirs("out", exist_ok=True)
first = 0
if "--resume" in sys.argv:
    saved = torch.load(sys.argv[-1])
    first = saved[sys.argv[1]]
for step in range(first, 100_000):
    update()
    if step % 1000 == 999:
        torch.save({"model": model.state_dict(), "step": step}, "out/last.pt")
"""


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    (folder := tmp_path / "site-packages" / "looplib").mkdir(parents=True)
    for name, text in LIBRARY.items():
        (folder / name).write_text(text)
    monkeypatch.syspath_prepend(folder.parent)
    monkeypatch.chdir(tmp_path)
    yield
    for name in [name for name in sys.modules if name.startswith("looplib")]:
        del sys.modules[name]


def run(text, *arguments, **options):
    Path("job.py").write_text(MODEL + text)
    return run_script("job.py", arguments, **options)


def places(report):
    return [(f.code, os.path.basename(f.file), f.line) for f in report.findings]


@pytest.mark.parametrize("width", [4, 5])
def test_a_library_s_loop_reaches_its_hooks_and_its_end(width):
    report = run(
        f"import looplib\nscore = lambda: model(torch.ones({width}).cuda())\n"
        "runner = looplib.Runner(update, [looplib.Every(70_000, score)])\n"
        "runner.run(300, 1000)\nassert runner.done == 300_000\n"
    )
    if width == 5:
        assert places(report) == [("shape-mismatch", "job.py", 9)]
        assert "step 70,000" in report.findings[0].message
    else:
        coverage = report.details["coverage"]
        assert (report.findings, coverage["complete"], coverage["total_steps"]) == (
            [],
            True,
            300_000,
        )


@pytest.mark.parametrize("epoch", [1, 40])
def test_ignite_reaches_the_end_of_an_epoch(epoch):
    pytest.importorskip("ignite")
    report = run(
        "from ignite.engine import Engine, Events\nengine = Engine(lambda *_: update())\n"
        f"engine.on(Events.EPOCH_COMPLETED(every={epoch}))(lambda: model(torch.ones(5).cuda()))\n"
        "engine.run(torch.utils.data.DataLoader(range(5000)), max_epochs=50)\n"
    )
    assert places(report) == [("shape-mismatch", "job.py", 10)]
    assert f"step {5000 * epoch:,}" in report.findings[0].message


def test_an_installed_recipe_is_the_user_s_code_and_a_generated_module_is_not():
    start = "import runpy\nrunpy.run_path('site-packages/looplib/recipe.py', run_name='__main__')"
    assert places(run(start)) == [("shape-mismatch", "recipe.py", 2)]
    call = "from looplib.generating import made\nmade()(model.weight, torch.ones(3).cuda())"
    assert places(run(call)) == [("shape-mismatch", "job.py", 9)]


def test_a_job_that_resumes_by_a_flag():
    resume = "--resume", "out/last.pt"
    report = run(RESUMING, "step", restart_with=resume)
    coverage = report.details["coverage"]
    assert (report.findings, coverage["complete"], coverage["restarted"]) == ([], True, True)
    report = run(RESUMING, "steps", restart_with=resume)
    assert places(report) == [("exception", "job.py", 13)]
    assert "on restart" in report.findings[0].message
    assert run(RESUMING, "step", restart_with=("--resume", "out/lost.pt")).status == "failed"
    assert not os.path.exists("out")


def test_a_flag_that_the_job_ignores_leaves_the_run_incomplete(capsys):
    Path("job.py").write_text(MODEL + RESUMING)
    assert main(["run", "job.py", "--restart-with", "--go-on"]) == 0
    output = capsys.readouterr().out
    assert "ok: incomplete, as the restart read none of the files" in output


@pytest.mark.parametrize("steps", [17, 20])
def test_no_epoch_is_lost_when_late_code_begins_inside_a_shortened_one(steps):
    report = run(
        "def ahead(loader):\n    yield from loader\n"
        "for epoch in range(400):\n"
        "    for _ in ahead(torch.utils.data.DataLoader(range(500))):\n        update()\n",
        steps=steps,
    )
    assert report.details["coverage"]["total_steps"] == 200_000


@pytest.mark.parametrize("epochs", [5, 500])
def test_a_loop_that_ends_by_counting_its_loader_s_passes(epochs):
    report = run(
        "loader = torch.utils.data.DataLoader(range(900))\n"
        "batches, epoch, step = iter(loader), 0, 0\n"
        "while True:\n"
        "    try:\n        next(batches)\n"
        "    except StopIteration:\n"
        "        batches, epoch = iter(loader), epoch + 1\n        next(batches)\n"
        f"    if epoch >= {epochs}:\n        break\n"
        "    update()\n    step += 1\n"
        "    if step % 1000 == 0:\n        print(step)\n"
        f"assert step == {900 * epochs}\n"
    )
    coverage = report.details["coverage"]
    assert (report.findings, coverage["total_steps"]) == ([], 900 * epochs)


def test_code_that_never_runs_puts_no_doubt_on_an_error():
    report = run(
        "seen, options = {}, type('Options', (), {'saves': True})()\n"
        "def unused(anything):\n    anything.saves = len(seen) > 0\n"
        "for step in range(10**7):\n    update()\n    seen[step] = step\n"
        "if options.saves:\n    torch.sav(model, 'last.pt')\n"
    )
    assert places(report) == [("exception", "job.py", 15)]
