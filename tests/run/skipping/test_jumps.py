import inspect
import traceback

import pytest
import torch
from torch.optim import lr_scheduler as schedules

from shapespec import dry_run
from tests.run.skipping.jobs import fault, is_unconfirmed, run, unreached_text

pytestmark = pytest.mark.usefixtures("too_long_to_run_whole")

LOOP = "for step in range(1, 100_001):\n    loss = train()\n"
# Epochs that are counted only where the loader runs out.
REOPENED = (
    "data, epoch = loader(5), 0\nbatches = iter(data)\nfor step in range(9000):\n"
    "    try:\n        (x,) = next(batches)\n    except StopIteration:\n"
    "        batches, epoch = iter(data), epoch + 1\n        (x,) = next(batches)\n    train(x)\n"
)
FIT = "def fit():\n    for step in range(1, 100_001):\n        yield step, train()\n"

# Each job calls `wrong()` first at the given step.
REACHED = {
    "every n steps": (LOOP + "    if step % 1000 == 0: wrong()", "1,000"),
    "bare remainder": (LOOP + "    if not step % 777: wrong()", "777"),
    "remainder in a variable": (LOOP + "    r = step % 640\n    if r == 0: wrong()", "640"),
    "divmod": (LOOP + "    _, r = divmod(step, 7000)\n    if r == 0: wrong()", "7,000"),
    "NumPy's remainder": (
        "import numpy as np\n" + LOOP + "    if np.mod(step, 3000) == 0: wrong()",
        "3,000",
    ),
    "a counter in an array": (
        "import numpy as np\nn = np.zeros(1, int)\n"
        + LOOP
        + "    n += 1\n    if n[0] == 8000: wrong()",
        "8,000",
    ),
    "an interval that doubles": (
        "due = 100\n" + LOOP + "    if step == due:\n        due *= 2\n"
        "        if due > 20_000: wrong()",
        "12,800",
    ),
    "a period that doubles": (
        "n = 100\n"
        + LOOP
        + "    if step % n == 0:\n        n *= 2\n        if n > 20_000: wrong()",
        "12,800",
    ),
    "a size that doubles": (
        "rows = 1\n" + LOOP + "    if step % 1000 == 0: rows *= 2\n    if rows == 256: wrong()",
        "8,000",
    ),
    "a mask": (LOOP + "    if step & 4095 == 0: wrong()", "4,096"),
    "a bare mask": ("n = 2048\n" + LOOP + "    if not (n - 1) & step: wrong()", "2,048"),
    "a mask in a variable": (LOOP + "    r = step & 0x3FF\n    if r == 0: wrong()", "1,024"),
    "beside a hash": (
        "h = 1\n" + LOOP + "    h = (h * 6364136223846793005 + 1) & 0xFFFF_FFFF_FFFF_FFFF\n"
        "    if h >> 40 & 1: pass\n    if step == 40_000: wrong()",
        "40,000",
    ),
    "a decay": ("e = 1.0\n" + LOOP + "    e *= 0.9999\n    if e < 0.05: wrong()", "29,956"),
    "a fast decay": ("e = 1.0\n" + LOOP + "    e *= 0.99\n    if e < 1e-30: wrong()", "6,874"),
    "a decay to a floor": (
        "e = 1.0\n" + LOOP + "    e = max(0.05, e * 0.9995)\n    if e == 0.05: wrong()",
        "5,990",
    ),
    "an average that rises": (
        "m = 0.0\n" + LOOP + "    m = 0.9998 * m + 0.0002 * 8\n    if m > 7: wrong()",
        "10,397",
    ),
    "a match": (LOOP + "    match step:\n        case 70_000 | 80_000: wrong()", "70,000"),
    "an array of milestones": (
        "import numpy as np\nmarks = np.arange(1, 4) * 30_000\n"
        + LOOP
        + "    if step in marks: wrong()",
        "30,000",
    ),
    "a set of NumPy's numbers": (
        "import numpy as np\nmarks = set(np.arange(1, 4) * 30_000)\n"
        + LOOP
        + "    if step in marks: wrong()",
        "30,000",
    ),
    "a generator that trains": (FIT + "for n, _ in fit():\n    if n == 60_000: wrong()", "60,000"),
    "its items numbered": (
        FIT
        + "for i, (n, _) in enumerate(fit(), 1):\n    assert i == n\n    if i == 60_000: wrong()",
        "60,000",
    ),
    "a generator of epochs": (
        "def fit():\n    for _ in range(90):\n        for (x,) in loader(500):\n"
        "            train(x)\n        yield\n"
        "for epoch, _ in enumerate(fit()):\n    if epoch == 59: wrong()",
        "30,000",
    ),
    "after such a generator": (FIT + "for _ in fit(): print(end='')\nwrong()", "100,000"),
    "after reading one whole": (FIT + "history = list(fit())\nwrong()", "100,000"),
    "the last entry of a log": (
        "log = [int] * 999 + [wrong]\nfor step in range(99_950):\n    train()\n"
        "    if step % 100 == 0: log[step // 100]()",
        "99,901",
    ),
    "a stage in the middle": (
        "for action in [int] * 6 + [wrong] + [int] * 5:\n    for _ in range(2000):\n"
        "        action()\n        train()",
        "12,001",
    ),
    "a stage of a dict": (
        "for _, action in dict(enumerate([int] * 6 + [wrong] + [int] * 5)).items():\n"
        "    for _ in range(2000):\n        action()\n        train()",
        "12,001",
    ),
    "a decay by epochs": (
        "lr = 1.0\nfor epoch in range(100):\n    for (x,) in loader(400):\n        train(x)\n"
        "    lr *= 0.9\n    if lr < 1e-3: wrong()",
        "26,400",
    ),
    "a schedule that runs out": (
        "rates = iter([0.1] * 99_000)\n" + LOOP + "    if next(rates, None) is None: wrong()",
        "100,000",
    ),
    "beside a log that is read back": (
        LOOP + "    with open(__file__ + '.log', 'a') as log: log.write('1\\n')\n"
        "rows = open(__file__ + '.log').readlines()\nwrong()",
        "100,000",
    ),
    "a shift": (LOOP + "    [int, int, wrong, int][step >> 15]()", "65,536"),
    "a quotient": (LOOP + "    [int, int, wrong, int][step // 30_000]()", "60,000"),
    "a counter that wraps": (
        "at = 0\n" + LOOP + "    [at] * 32 if at + 32 <= 65_530 else wrong()\n"
        "    at = (at + 32) % 65_530",
        "2,048",
    ),
    "a queue that its batches don't fill evenly": (
        "at, queue = 0, [int] * 65_530 + [wrong] * 32\n"
        + LOOP
        + "    queue[at + 31]()\n    at += 32\n    at %= 65_530",
        "2,048",
    ),
    "a slice of an endless loader": (
        "import itertools\ndef batches(data):\n    while True:\n        yield from data\n"
        "for i, (x,) in enumerate(itertools.islice(batches(loader(100)), 10**6), 1):\n"
        "    train(x)\n    if i == 700_000: wrong()",
        "700,000",
    ),
    "a rounded share": (LOOP + "    [int, int, wrong, int][int(step / 100_001 * 4)]()", "50,001"),
    "a table": ("plan = {25_000: wrong}\n" + LOOP + "    plan.get(step, int)()", "25,000"),
    "bisect": (
        "import bisect\nends = [9000, 30_000, 50_000]\n"
        + LOOP
        + "    [int, int, wrong, int][bisect.bisect(ends, step)]()",
        "30,000",
    ),
    "a list that empties": (
        "todo = [0] * 20_000\nwhile todo:\n    todo.pop()\n    train()\nwrong()",
        "20,000",
    ),
    "after a warm-up": (LOOP + "    if step > 5000: wrong()", "5,001"),
    "both": (LOOP + "    if step > 5000 and step % 300 == 0: wrong()", "5,100"),
    "both, the other way": (LOOP + "    if step % 300 == 0 and step > 5000: wrong()", "5,100"),
    "a window": (LOOP + "    if 7000 <= step < 7002: wrong()", "7,000"),
    "milestones": (LOOP + "    if step in (300, 4000):\n        if step > 300: wrong()", "4,000"),
    "a helper": (
        "def every(n): return step % n == 0\n"
        + LOOP
        + "    if every(10): pass\n    if every(2500): wrong()",
        "2,500",
    ),
    "a second phase": (
        "late = False\n"
        + LOOP
        + "    if step == 5050: late = True\n    if step % 100 == 0:\n        if late: wrong()",
        "5,100",
    ),
    "tokens": (
        "tokens = 0\nwhile True:\n    train()\n    tokens += 4096\n    if tokens >= 1e9: wrong()",
        "244,141",
    ),
    "a counter that is reset": (
        "n = saves = 0\n"
        + LOOP
        + "    n += 1\n    if n == 500:\n        n = 0\n        saves += 1\n"
        + "        if saves == 40: wrong()",
        "20,000",
    ),
    "a moving mark": (
        "due = 800\n" + LOOP + "    if step >= due:\n        due += 800\n        wrong()",
        "800",
    ),
    "an attribute": (
        "class Run:\n    def go(self):\n        self.n = 0\n        while self.n < 9000:\n"
        "            train()\n            self.n += 1\n            if self.n == 8000: wrong()\n"
        "Run().go()",
        "8,000",
    ),
    "accumulation": (
        "updates = 0\nfor i in range(80_000):\n    if (i + 1) % 4 == 0:\n        train()\n"
        "        updates += 1\n        if updates % 500 == 0: wrong()",
        "500",
    ),
    "a later epoch": (
        "for epoch in range(90):\n    for (x,) in loader(500):\n        train(x)\n"
        "    if epoch == 59: wrong()",
        "30,000",
    ),
    "the start of one later epoch": (
        "for epoch in range(90):\n    if epoch == 59: wrong()\n"
        "    for (x,) in loader(500):\n        train(x)",
        "29,500",
    ),
    "within a shortened epoch": (
        "for i, (x,) in enumerate(loader(5000)):\n    train(x)\n    if i == 2999: wrong()",
        "3,000",
    ),
    "behind a progress bar": (
        "from tqdm import tqdm\n"
        "for i, (x,) in tqdm(enumerate(loader(5000), 1), disable=True):\n"
        "    train(x)\n    if i == 3000: wrong()",
        "3,000",
    ),
    "a loader that is opened again": (
        "data = loader(100)\nbatches = iter(data)\nfor step in range(1, 9000):\n"
        "    try:\n        (x,) = next(batches)\n    except StopIteration:\n"
        "        batches = iter(data)\n        (x,) = next(batches)\n"
        "    train(x)\n    if step == 7000: wrong()",
        "7,000",
    ),
    "its count of epochs": (REOPENED + "if epoch == 1799: wrong()", "9,000"),
    "an endless generator": (
        "def batches():\n    while True:\n        yield torch.ones(2, 4)\n"
        "for step, x in zip(range(1, 10**9), batches()):\n    train(x)\n"
        "    if step == 10**8: wrong()",
        "100,000,000",
    ),
    "after the loop": (LOOP + "wrong()", "100,000"),
    "after a break": (
        "import itertools\nfor step in itertools.count(1):\n    train()\n"
        "    if step == 4321: break\nwrong()",
        "4,321",
    ),
    "a list's length": (
        "seen = []\n" + LOOP + "    seen.append(loss.item())\n    if len(seen) == 900: wrong()",
        "900",
    ),
}

CLEAN = {
    "beyond the end": "for step in range(3000):\n    train()\n    if step == 3000: wrong()",
    "beyond a break": LOOP + "    if step == 900: break\n    if step % 1000 == 0: wrong()",
    "beyond the data": (
        "n = 0\nfor epoch in range(3):\n    for (x,) in loader(300):\n        train(x)\n"
        "        n += 1\n        if n > 900: wrong()\nassert n == 900"
    ),
    "beyond a generator": (
        "def batches():\n    for i in range(700):\n        yield i\n"
        "for i in batches():\n    train()\n    if i >= 700: wrong()"
    ),
    "a short last batch from a generator": (
        "def batches():\n    for i in range(0, 7003, 10):\n        yield min(10, 7003 - i)\n"
        "n = 0\nfor rows in batches():\n    train()\n    n += rows\nassert n == 7003"
    ),
    "an iterator that wraps around": (
        "class Data:\n    at = 0\n    def __iter__(self): return self\n    def __next__(self):\n"
        "        self.at = [*range(1, 300), 0][self.at]\n"
        "for step, _ in zip(range(2000), Data()): train()"
    ),
    "beyond a decay": (
        "lr = 1.0\n"
        + LOOP
        + "    lr *= 0.99\n    if lr < 1e-3: break\n    if step == 5000: wrong()"
    ),
    "a slow decay that stays above its mark": (
        "e = 1.0\n" + LOOP + "    e *= 0.99999\n    if e < 0.3: wrong()\nif e > 0.37: wrong()"
    ),
    "a decay that stays above 0": "e = 1.0\n" + LOOP + "    e *= 0.999\n    if e <= 0: wrong()",
    "the reader of a generator that trains": (
        FIT + "seen = []\nfor i, (n, _) in enumerate(fit()):\n    seen.append(n)\n"
        "if i != 99_999 or len(seen) != n: wrong()"
    ),
    "a generator that yields now and then": (
        "def fit():\n    for step in range(1, 50_001):\n        train()\n"
        "        if step % 300 == 0: yield step\n"
        "for i, n in enumerate(fit(), 1):\n    if n != 300 * i: wrong()\nif i != 166: wrong()"
    ),
    "an iterator beside the loop": (
        "turns = iter(range(1, 100_001))\n" + LOOP + "    if next(turns) != step: wrong()"
    ),
    "a loop's iterator in a variable": (
        "import itertools\nturns, n = itertools.count(1), 0\nfor step in turns:\n    train()\n"
        "    n += 1\n    if n != step: wrong()\n    if n == 9000: break"
    ),
    "beyond a slice": (
        "from itertools import count, islice\nn = 0\nfor _ in islice(count(), 9000):\n"
        "    train()\n    n += 1\n    if n > 9000: wrong()\nassert n == 9000"
    ),
    "a counter under a mask": "at = 0\n" + LOOP + "    range(1024)[at]\n    at = at + 1 & 1023",
    "never together": LOOP + "    if step % 100 == 0 and step % 2 == 1: wrong()",
    "a list": (
        "seen = []\n"
        + LOOP
        + "    seen.append(loss.item())\n    if step % 1000 == 0: seen[step - 1], seen[-900]\n"
        + "assert len(seen) == 100_000"
    ),
    "a count of a loader's ends": REOPENED + "if epoch != 1799: wrong()",
    "an interval that outgrows the job": (
        "due = 100\n" + LOOP + "    if step == due: due *= 2\nif due != 102_400: wrong()"
    ),
    "a rare counter": "n = 0\n" + LOOP + "    if step % 70 == 0: n += 1\nassert n == 1428",
    "a counter that stops": (
        "n = 0\n" + LOOP + "    if step % 70 == 0 and step < 800: n += 1\nassert n == 11"
    ),
}


@pytest.mark.parametrize("name", REACHED)
def test_a_late_fault_is_found_with_its_step(tmp_path, name):
    body, step = REACHED[name]
    report = run(tmp_path, body)
    assert f"at step {step}" in fault(report), report
    assert report.steps <= 20


@pytest.mark.parametrize("name", CLEAN)
def test_skipped_steps_cause_no_finding(tmp_path, name):
    report = run(tmp_path, CLEAN[name])
    assert report.findings == [] and report.coverage["complete"], report


@pytest.mark.parametrize("loop", ["epochs", "steps"])
@pytest.mark.parametrize(
    "update",
    [
        "at = (at + 32) % 65_536",
        "at += 32; at %= 65_536",
        "at = (at + 32) & 65_535",
        "at = 0xFFFF & (at + 32)",
        "at += 32; at &= 65_535",
        "size = 65_536; at = (at + 32) & (size - 1)",
        "kept[0] = (int(kept) + 32) % 65_536; at = int(kept)",
    ],
)
def test_a_counter_that_wraps_has_its_true_value_at_the_end(tmp_path, loop, update):
    epochs = "for epoch in range(200):\n  for _ in loader(125):\n"
    body = (
        "at, kept = 0, torch.zeros(1, dtype=torch.long)\n"
        + (epochs if loop == "epochs" else "for _ in range(25_000):\n")
        + f"    train()\n    torch.zeros(65_536)[at : at + 32] = torch.ones(32)\n    {update}\n"
        + "if at == 25_000 * 32 % 65_536: wrong()"
    )
    assert "after the loop" in fault(run(tmp_path, body))


@pytest.mark.parametrize(
    ("update", "last"),
    [
        ("at = at + 1 if at + 1 < 7000 else 0", 2000),
        ("at += 1\n    if at >= 7000: at = 0", 2000),
        ("at = min(at + 1, 6999)", 6999),
        ("at = max(0, min(6999, at + 1))", 6999),
        ("if at < 6999: at += 1", 6999),
    ],
)
def test_a_counter_that_is_reset_or_capped_stays_in_range(tmp_path, update, last):
    body = f"at = 0\n{LOOP}    range(7000)[at]\n    {update}\nif at == {last}: wrong()"
    assert "after the loop" in fault(run(tmp_path, body))


@pytest.mark.parametrize("in_helper", [False, True])
@pytest.mark.parametrize(
    ("test", "count"),
    [
        ("math.log2(step).is_integer()", 17),
        ("math.isqrt(step) ** 2 == step", 316),
        ("str(step).endswith('000')", 100),
    ],
)
def test_a_list_under_an_unseen_test_causes_no_error(tmp_path, test, count, in_helper):
    body = (
        f"import math\nseen = []\ndef is_due(step): return {test}\n{LOOP}"
        f"    if {'is_due(step)' if in_helper else test}: seen.append(1.0)\n"
        f"torch.tensor(seen).view({count})"
    )
    assert is_unconfirmed(run(tmp_path, body))


@pytest.mark.parametrize(
    ("use", "error"),
    [
        ("open(f'{folder}/{step}/{step}.pt').close()", None),
        ("open(f'{folder}/5000/5000.pt').close()", "unconfirmed"),
        ("open(f'{folder}/{step}/{step}.pth')", "FileNotFoundError"),
        ("open(f'{folder}/{step:08}/{step}.pt')", "FileNotFoundError"),
        ("os.remove(f'{folder}/{step}')", "IsADirectoryError"),
    ],
)
def test_a_missing_file_counts_unless_a_skipped_step_may_have_written_it(tmp_path, use, error):
    body = (
        f"folder = os.path.dirname(__file__)\n{LOOP}    if step % 100 == 0:\n"
        "        os.mkdir(f'{folder}/{step}')\n"
        "        open(f'{folder}/{step}/{step}.pt', 'w').close()\n"
        f"{use}  # FAULT"
    )
    report = run(tmp_path, body)
    if error == "unconfirmed":
        assert is_unconfirmed(report)
    else:
        assert (error in fault(report)) if error else (report.findings == [])


@pytest.mark.parametrize(
    "use",
    ["low, high = [best] * 3", "torch.tensor([[best, best], [best]])"],
)
def test_a_fault_of_structure_counts_although_the_values_are_rough(tmp_path, use):
    body = f"best = 0.0\n{LOOP}    best += loss.item()\n{use}  # FAULT"
    assert "after the loop" in fault(run(tmp_path, body))


def test_a_finding_names_the_test_that_led_to_it(tmp_path):
    body = (
        f"rows = tokens = 0\n{LOOP}    rows += 2\n    tokens += 8\n    if rows % 2000 == 0: pass\n"
        "    if tokens % 8000 == 0: wrong()"
    )
    assert "when `tokens` is 8,000" in fault(run(tmp_path, body))


def test_the_variable_of_a_comprehension_is_no_state(tmp_path):
    body = "sizes = [n for n in (1, 2) if n]\n" + LOOP + "    if step == 900: sizes.index(3)"
    assert "at step 900" in run(tmp_path, body).findings[0].message


def test_an_epoch_that_goes_on_to_its_true_length_is_counted_once(tmp_path):
    report = run(tmp_path, "for _ in range(20):\n    for (x,) in loader(125):\n        train(x)")
    assert report.coverage["total_steps"] == report.coverage["steps"][-1][1] == 2500


@pytest.mark.parametrize("clock", ["time.time()", "now()", "datetime.now().timestamp()"])
def test_a_save_by_the_clock_is_reached(tmp_path, clock):
    body = (
        f"from time import monotonic as now\nfrom datetime import datetime\nlast = {clock}\n"
        f"{LOOP}    if {clock} - last > 1800: wrong()"
    )
    assert "at step 1,8" in fault(run(tmp_path, body))


def test_an_endless_loop_stops_when_nothing_new_is_ahead(tmp_path):
    report = run(tmp_path, "n = 0\nwhile True:\n    train()\n    n += 1\n    if n % 500 == 0: pass")
    assert (report.status, report.steps) == ("ok", 20)
    assert report.coverage["is_endless"] and report.coverage["steps"][-1][1] >= 1500


def test_without_late_code_the_run_ends_at_the_budget(tmp_path):
    report = run(tmp_path, REACHED["every n steps"][0], late=False)
    assert (report.status, report.steps) == ("ok", 20)
    assert report.summary.endswith("ran 20 of 100,000 steps")
    assert "wrong()" in unreached_text(report)


def test_a_longer_job_costs_no_more_steps(tmp_path):
    body = "for step in range({}):\n    train()\n    if step % 1000 == 0: print(end='')"
    short, long = (run(tmp_path, body.format(steps)) for steps in (10_000, 1_000_000))
    assert long.coverage["total_steps"] == 1_000_000 and long.operations == short.operations


def test_a_function_gets_its_code_back_and_keeps_its_source_and_tracebacks(capsys):
    def job():
        optimizer = torch.optim.SGD(torch.nn.Linear(2, 2).parameters())
        for step in range(5000):
            optimizer.step()
            if step == 4000:
                print(traceback.extract_stack()[-1].line, inspect.getsource(job), end="")

    code = job.__code__
    assert dry_run(job).status == "ok" and job.__code__ is code
    printed = capsys.readouterr().out
    assert printed.startswith("print(traceback") and printed.endswith(inspect.getsource(job))


def test_the_caller_s_counters_and_lists_are_left_as_after_the_traced_steps():
    counts, seen = {"steps": 0}, []

    def job():
        optimizer = torch.optim.SGD(torch.nn.Linear(2, 2).parameters())
        for step in range(5000):
            optimizer.step()
            counts["steps"] += 1
            seen.append(step)

    assert dry_run(job).coverage["total_steps"] == 5000
    assert (counts["steps"], seen) == (20, list(range(20)))


def test_ranks_jump_together_to_a_branch_that_only_one_has(tmp_path):
    body = """
        import torch.distributed as dist
        dist.init_process_group("gloo")
        for step in range(1, 5000):
            train()
            dist.all_reduce(torch.ones(1))
            if dist.get_rank() == 0 and step % 1000 == 0:
                {}  # FAULT
        dist.barrier()
    """
    assert run(tmp_path, body.format("pass"), ranks=2).findings == []
    report = run(tmp_path, body.format("dist.barrier()"), ranks=2)
    assert fault(report) and "after 1,000 steps" in str(report)


def test_the_first_of_two_loops_does_not_pass_for_the_whole_job(tmp_path):
    report = run(tmp_path, "for _ in range(100): train()\n" + LOOP + "    if step == 4000: wrong()")
    assert "at step 4,100, when `step` is 4,000" in fault(report)
    assert report.coverage["total_steps"] is None


def test_a_fault_in_the_reader_of_a_generator_is_not_after_the_loop(tmp_path):
    report = run(tmp_path, FIT + "for n, _ in fit():\n    if n == 60_000: wrong()")
    assert fault(report).endswith("this would happen at step 60,000")


@pytest.mark.parametrize("call", ["main()", "print(main())", "best = Job().main()"])
def test_a_fault_does_not_depend_on_what_its_function_would_return(tmp_path, call):
    body = f"""
        def main(self=None):
            rate = 1.0
            for step in range(1, 9001):
                train()
                rate *= 0.9999
                if step % 4000 == 0:
                    int("x")  # FAULT
            return rate
        class Job:
            main = main
        {call}
    """
    assert "step 4,000" in fault(run(tmp_path, body))


def test_a_doubtful_result_still_excuses_the_call_that_it_goes_into(tmp_path):
    body = """
        seen = set()
        def count(known=None):
            assert known in (None, 9000)
            return len(seen)
        for step in range(9000):
            train()
            seen.add(step)
        count(count())
    """
    assert run(tmp_path, body).status == "ok"


def test_a_while_that_makes_no_steps_is_not_the_end_of_training(tmp_path):
    body = """
        import random
        def halved(side):
            while side >= 512:
                side //= 2
        for step in range(1, 100_001):
            halved(random.randrange(60, 120))
            train()
            if step % 100 == 0: pass
            if step % 50_000 == 0: wrong()
    """
    assert "at step 50,000" in fault(run(tmp_path, body))


@pytest.mark.parametrize(
    "build",
    [
        lambda optimizer: schedules.CosineAnnealingLR(optimizer, 5000),
        lambda optimizer: schedules.StepLR(optimizer, 700, 0.5),
        lambda optimizer: schedules.LambdaLR(optimizer, lambda n: 1 / (n + 1)),
        lambda optimizer: schedules.OneCycleLR(optimizer, 0.1, 5000),
    ],
)
def test_a_schedule_has_its_true_rate_after_a_jump(build):
    def job(note):
        optimizer = torch.optim.SGD(torch.nn.Linear(2, 2).parameters(), lr=0.1)
        schedule = build(optimizer)
        for step in range(4000):
            note(step, optimizer.param_groups[0]["lr"])
            optimizer.step()
            schedule.step()

    real, visited = {}, {}
    job(real.__setitem__)
    assert dry_run(lambda: job(lambda *pair: visited.update([pair]))).status == "ok"
    assert 3999 in visited and len(visited) < 100
    assert visited == pytest.approx({step: real[step] for step in visited})
