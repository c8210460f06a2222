import json

from shapespec import dry_run
from shapespec.cli.main import main
from tests.run.skipping.jobs import HEAD, run

BODY = """\
import helpers
for step in range(100):
    train()
    if step == 500:
        wrong()
        print("never")
    if step < 0:
        print("no tensor here")
helpers.used()
"""
HELPERS = "def used():\n    return 1\n\ndef unused():\n    return 2\n"


def test_json_has_every_block_and_the_text_those_with_tensors(tmp_path):
    (tmp_path / "helpers.py").write_text(HELPERS)
    report, top = run(tmp_path, BODY), HEAD.count("\n")
    blocks = {(b["file"].rpartition("/")[2], b["line"], b["end_line"]) for b in report.unreached}
    assert blocks == {
        *(("train.py", 11, 11), ("train.py", 13, 13), ("helpers.py", 5, 5)),
        *(("train.py", top + 5, top + 6), ("train.py", top + 8, top + 8)),
    }
    assert f"train.py:{top + 5}-{top + 6}: wrong()" in str(report)
    assert "no tensor here" not in report.to_text(verbose=True)


def test_the_jobs_own_evaluation_comes_before_an_unused_module(tmp_path):
    unused = "import torch\ndef unused(x):\n" + "    x = torch.relu(x)\n" * 30
    (tmp_path / "zoo.py").write_text(unused)
    body = "import zoo\nfor step in range(3):\n    train()\n    if step == 9:\n        wrong()\n"
    report = run(tmp_path, body)
    lines = report.sections["not reached"]
    assert lines[0].endswith(": wrong()") and "zoo.py:3-32" in lines[-1]
    assert lines[0] in str(report) and "zoo.py" not in str(report)
    assert report.unreached[-1]["file"].endswith("zoo.py")


def test_the_code_after_the_loop_is_unreached_without_late_code(tmp_path):
    (tmp_path / "helpers.py").write_text(HELPERS)
    (tmp_path / "train.py").write_text(HEAD + BODY)
    assert main(["run", "train.py", "--no-late", "--json", "report.json"]) == 0
    blocks = json.loads((tmp_path / "report.json").read_text())["unreached"]
    last = (HEAD + BODY).count("\n")
    assert {"file": str(tmp_path / "train.py"), "line": last, "end_line": last} in blocks


def test_of_a_function_s_file_only_what_it_could_call_is_listed():
    def job():
        if not HEAD:
            print("never")

    line = job.__code__.co_firstlineno + 2
    assert dry_run(job).unreached == [{"file": __file__, "line": line, "end_line": line}]


def test_a_block_that_any_rank_or_worker_runs_is_reached(tmp_path):
    body = """
        class Rows(list):
            def __getitem__(self, index):
                return torch.ones(4)
        if os.environ["RANK"] == "1":
            for x in DataLoader(Rows([0] * 4), 2, num_workers=1, multiprocessing_context="fork"):
                train(x)
        else:
            train()
    """
    report = run(tmp_path, body, ranks=2)
    assert [block["line"] for block in report.unreached] == [11, 13]


def test_an_optimizer_that_never_steps_is_warned_of(tmp_path):
    report = run(tmp_path, "model(torch.ones(2, 4).cuda()).sum().backward()")
    assert [(f.code, f.line) for f in report.findings] == [("no-step", 4)]
    assert report.status == "ok"
