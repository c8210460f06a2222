"""Errors after a skip: those of our making are settled or unconfirmed, and all others stand."""

import pytest

from shapespec.run.driver import reruns
from tests.run.skipping.jobs import fault, is_unconfirmed, run, unreached_text

LOOP = "for step in range(1, 1001):\n    loss = train()\n"
FIT = "def fit():\n    for step in range(1, 1001):\n        yield step, train()\n"
LOG = "__file__ + '.log'"

# Correct jobs with state that no jump can move.
NOT_MOVED = {
    "a reader with no call": FIT + "for i, (n, _) in enumerate(fit(), 1): pass\nassert i == n",
    "a generator that is read whole": FIT + "assert len(list(fit())) == 1000",
    "its items, reshaped": FIT + "ns = [n for n, _ in fit()]\ntorch.tensor(ns).view(10, 100)",
    "a sum that speeds up": "n = 0\n" + LOOP + "    n += step\nif n != 500_500: wrong()",
    "a log that is appended to": (
        f"{LOOP}    with open({LOG}, 'a') as log: log.write('1\\n')\n"
        f"rows = [float(row) for row in open({LOG})]\ntorch.tensor(rows).view(-1, 500)"
    ),
    "a log that stays open": (
        f"import numpy as np\nlog = open({LOG}, 'w')\n{LOOP}    print(1, file=log)\n"
        f"log.close()\nnp.loadtxt({LOG})[500]"
    ),
    "a log in memory": (
        f"import csv, io\nlog = io.StringIO()\nrows = csv.writer(log)\n{LOOP}"
        "    rows.writerow([step])\nlog.getvalue().split()[500]"
    ),
    "a counter that a library caps": (
        f"import numpy as np\nat = 0\n{LOOP}    range(300)[at]\n    at = np.clip(at + 1, 0, 299)"
    ),
    "a list of tensors": (
        f"seen = []\n{LOOP}    seen.append(loss.detach())\ntorch.stack(seen).view(10, 100)"
    ),
    "a dict": "seen = {}\n" + LOOP + "    seen[step] = 1\n    if step == 500: seen[250]",
    "a set": "seen = set()\n" + LOOP + "    seen.add(step)\nif len(seen) < 900: wrong()",
    "a message about a device": (
        f"seen = set()\n{LOOP}    seen.add(step)\nassert len(seen) == 1000, 'device dtype shape'"
    ),
    "a list under a range": (
        f"seen = []\n{LOOP}    if step in range(0, 901, 3): seen.append(1)\n"
        "torch.tensor(seen).view(300)"
    ),
    "a sum of the steps that are logged": (
        f"n = 0\n{LOOP}    if step % 20 == 0: n += step\nif n != 25_500: wrong()"
    ),
    "a tensor that counts": f"n = torch.zeros(())\n{LOOP}    n += 1\nassert n.item() == 1000",
    "an array": (
        f"import numpy as np\nseen = np.zeros(1001)\n{LOOP}    seen[step] = 1\n"
        "assert seen[1:].all()"
    ),
    "files": (
        f"{LOOP}    if step % 50 == 0: open(f'{{step}}.txt', 'w').close()\nopen('500.txt').close()"
    ),
    "a computed argument": (
        f"seen = set()\n{LOOP}    seen.add(step)\ndef end(n, items): items[n]\n"
        "end(400 + 500, items=sorted(seen))"
    ),
    "a member, through a helper": (
        "class Log:\n    def __init__(self): self.rows = {}\n"
        "    def note(self, n): self.rows[n] = 1\ndef last(rows, n): return rows[n]\n"
        f"log = Log()\n{LOOP}    log.note(step)\nlast(log.rows, 700)"
    ),
}

HOLDERS = {
    "namespaces": "from types import SimpleNamespace as S\nplan, log = S(rates=[1]), S(rates={})\n",
    "classes": "class A: rates = [1]\nclass B: pass\nplan, log = A(), B()\nlog.rates = {}\n",
}
SET = "seen = set()\n" + LOOP + "    seen.add(step)\n"
FAULTY = {
    "after a score that is compared with a marker": (
        "def checked(x):\n    if x.item() == -1.0: return None, True\n    return x, False\n"
        "for step in range(1, 1001):\n    loss, stop = checked(train().square())\n"
        "    if stop: break\n    if step == 500: wrong()"
    ),
    **{
        f"a namesake in {name}": f"{head}{LOOP}    log.rates[step] = 1\nplan.rates[2]  # FAULT"
        for name, head in HOLDERS.items()
    },
    "a file with a digit": LOOP + "    if step % 50 == 0: pass\nopen('test.h5')  # FAULT",
    "a doubtful number in the message": SET + "assert model.in_features == 5, len(seen)  # FAULT",
    "a computed argument beside a doubtful one": SET + "def end(sizes, **more):\n"
    "    sizes[3]  # FAULT\nend([1, 2] + [3], seen=seen)",
    "beside a doubtful argument": SET + "def end(seen, sizes):\n    sizes[3]  # FAULT\n"
    "sizes = [1]\nend(seen, sizes)",
    "a doubtful tensor on the wrong device": SET + "model(torch.ones(len(seen), 4))  # FAULT",
    "after a shortened epoch, under a count": "n = 0\nfor (x,) in loader(900):\n    n += 1\n"
    "if n % 1 == 0: wrong()",
}


@pytest.mark.parametrize("name", NOT_MOVED)
def test_an_error_of_our_making_is_settled(tmp_path, name):
    report = run(tmp_path, NOT_MOVED[name])
    assert report.findings == [] and report.coverage["complete"], report


def test_a_reader_that_stops_early_is_followed_to_its_end(tmp_path):
    body = FIT + "for i, _ in zip(range(500), fit()):\n    if _[0] > 500: wrong()"
    report = run(tmp_path, body)
    assert report.findings == [] and report.coverage["complete"], report


@pytest.mark.usefixtures("too_long_to_run_whole")
class TestPastTheBudget:
    @pytest.mark.parametrize("name", NOT_MOVED)
    def test_an_error_of_our_making_is_unconfirmed(self, tmp_path, name):
        assert is_unconfirmed(run(tmp_path, NOT_MOVED[name]))

    @pytest.mark.parametrize("name", FAULTY)
    def test_any_other_stands(self, tmp_path, name):
        assert fault(run(tmp_path, FAULTY[name]))

    def test_it_names_the_cause_and_the_code_that_did_not_run(self, tmp_path):
        report = run(tmp_path, NOT_MOVED["a dict"])
        assert "seen[250]" in unreached_text(report)
        assert "may not fail here: it depends on `seen`" in str(report)

    def test_it_hides_no_later_error(self, tmp_path):
        report = run(tmp_path, NOT_MOVED["a dict"] + "\nwrong()")
        assert [found.code for found in report.findings] == ["shape-mismatch", "unconfirmed"]

    def test_what_follows_from_it_is_no_error(self, tmp_path):
        body = SET + "def nth(): return sorted(seen)[900]\nn = nth()\nassert n + 1 == 902"
        assert is_unconfirmed(run(tmp_path, body))


@pytest.mark.parametrize(("rows", "status"), [(200, "ok"), (199, "failed")])
def test_a_long_job_s_evaluation_is_settled_by_itself(tmp_path, monkeypatch, rows, status):
    monkeypatch.setattr(reruns, "LONG_JOB", 20_000)
    body = "for _ in range(1_000_000): train()\n"
    report = run(tmp_path, body + f"torch.cat([x for (x,) in loader(100)]).view({rows}, 4)")
    assert report.status == status and "unconfirmed" not in str(report)
    assert report.coverage["complete"] == (status == "ok")
