import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from shapespec import Report
from shapespec.cli.main import main
from shapespec.run.driver.fitting import Trial, search

LIMIT = 1 << 34


def fit(needs, is_valid=lambda number: True):
    def run(number):
        outcome = "fits" if needs(number) <= LIMIT else "too large"
        return Trial(number, outcome if is_valid(number) else "fails", needs(number), Report())

    found = search(run, LIMIT)
    return found.largest and found.largest.number, len(found.trials), found.limit


@given(st.integers(1, 20_000), st.floats(0, 0.9), st.sampled_from([1, 2]), st.floats(0, 0.9))
def test_the_greatest_is_found_in_a_few_runs(answer, fixed, power, flat):
    def needs(number):
        growing = (1 - fixed) * (number / (answer + 0.5)) ** power
        return int(LIMIT * max(fixed + growing, flat))

    largest, runs, _ = fit(needs)
    assert largest == answer and runs <= (6 if not flat and answer < 2000 else 16)


@pytest.mark.parametrize("unit", [2, 8, 3, 12, 64])
def test_numbers_that_must_divide(unit):
    assert fit(lambda n: n * (LIMIT // 1001), lambda n: n % unit == 0)[0] == 1001 // unit * unit


@pytest.mark.parametrize("ceiling", [77, 512, 1000, 1024])
def test_a_ceiling_is_told_from_the_memory(ceiling):
    largest, _, limit = fit(lambda n: n * (LIMIT // 5000), lambda n: n <= ceiling)
    assert (largest, limit.outcome) == (ceiling, "fails")


JOB = """
import sys, torch
size = int(sys.argv[1].removeprefix("data.batch="))
model = torch.nn.Linear({width}, 1 << 14).cuda()
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for step in range(1000):
    model(torch.randn({rows}, {width}, device="cuda")).relu().sum().backward()
    optimizer.step()
    optimizer.zero_grad()
{after}
"""


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def run(*words, width=64, rows="size * 64", after=""):
        (tmp_path / "job.py").write_text(JOB.format(width=width, rows=rows, after=after))
        status = main([*words[:1], "job.py", "--gpu", "t4", "--json", "r.json", "--", *words[1:]])
        return status, json.loads((tmp_path / "r.json").read_text()), capsys.readouterr()

    return run


def test_the_answer_fits_and_the_next_does_not(command):
    status, report, printed = command("fit", "data.batch={}")
    assert status == 0 and len(report["trials"]) <= 6 and "8 fits" in printed.err
    assert f"the largest that fits is {report['largest']}" in printed.out
    assert 0 <= report["headroom_bytes"] < 1 << 24
    assert [command("run", str(report["largest"] + more))[0] for more in (0, 1)] == [0, 1]


def test_the_final_evaluation_counts(command):
    evaluation = 'model(torch.randn(size * 640, 64, device="cuda"))'
    with_it, without = (command("fit", "{}", after=text)[1] for text in (evaluation, ""))
    assert with_it["largest"] < without["largest"] / 2


def test_if_nothing_fits_it_says_what_takes_the_memory(command):
    status, report, printed = command("fit", "{}", width=1 << 18)
    assert (status, report["largest"]) == (1, None) and "parameters 16.0 GiB" in printed.out


def test_a_number_that_changes_nothing(command):
    status, report, _ = command("fit", "{}", rows=4)
    assert (status, report["largest"]) == (3, None)


def test_wrong_usage(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert main(["fit", "job.py", "--gpu", "t4", "--", "8"]) == 2
    assert main(["fit", "job.py", "--", "{}"]) == 2
    assert "--gpu" in capsys.readouterr().err
