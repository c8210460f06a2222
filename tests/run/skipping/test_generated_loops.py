"""Generated loops get the same verdict from a dry run as from running them to their end."""

import runpy

from hypothesis import given, settings
from hypothesis import strategies as st

from shapespec.run.driver.scripts import run_script

HEAD = """\
import collections, io, torch
optimizer = torch.optim.SGD([torch.nn.Parameter(torch.ones(1))], lr=1.0)
schedule = torch.optim.lr_scheduler.StepLR(optimizer, 100, 0.5)
class Meter:
    def __init__(self):
        self.total = 0
    def add(self, number):
        self.total += number
def main():
    step = count = rare = at = 0
    seen, window, rate = [], [], 1.0
    table, visited, log, meter, tally = {}, set(), io.StringIO(), Meter(), collections.Counter()
"""
periods, marks = st.sampled_from([7, 50, 64, 100, 250, 333, 1000]), st.integers(30, 1500)
tests = st.one_of(
    st.builds("step % {} == 0".format, periods),
    st.builds("(step + 1) % {} == 0".format, periods),
    st.builds("step {} {}".format, st.sampled_from(["==", ">", ">="]), marks),
    st.builds("step & {} == 0".format, st.sampled_from([63, 255, 1023])),
    st.builds("rate < {}".format, st.sampled_from([0.9, 0.5, 0.05])),
    st.builds("count >= {}".format, marks),
    st.builds("len(seen) == {}".format, marks),
    st.builds("{} in visited".format, marks),
    st.builds("len(table) == {}".format, marks),
    st.builds("log.tell() == {}".format, marks),
    st.builds("meter.total > 100 * {}".format, marks),
    st.builds("tally[0] == {} // 7".format, marks),
    st.builds("schedule.get_last_lr()[0] < {}".format, st.sampled_from([0.3, 0.01, 0.0001])),
    st.builds("step > {} and step % {} == 0".format, marks, periods),
)
checks = st.sampled_from(
    [
        "assert len(seen) == step",
        "assert count == 3 * step",
        "assert seen[step // 2] == step // 2 + 1",
        "assert sum(seen) == step * (step + 1) // 2",
        "assert rare == step // PERIOD",
        "assert len(window) == step % PERIOD",
        "range(SIZE)[at]",
        "assert table[step // 2 + 1] == step // 2 + 1",
        "assert len(visited) == len(log.getvalue()) == tally.total() == step",
        "assert meter.total == step * (step + 1) // 2",
        "assert optimizer.param_groups[0]['lr'] == 0.5 ** (step // 100)",
        "print(end=''[: seen[-20]] if step > 20 else '')",
    ]
)
actions = st.one_of(checks, checks, st.sampled_from(["{}['missing']", "None + 1", "return"]))
bounded = st.sampled_from(
    [
        "at = (at + 3) % SIZE",
        "at += 7; at %= SIZE",
        "at = (at + 3) & 15",
        "at = at + 1 if at + 1 < SIZE else 0",
        "at = 0 if at + 5 >= SIZE else at + 5",
        "at = min(at + 2, SIZE - 1)",
        "at += at < SIZE - 1",
        "at = at - 1 if at else SIZE - 1",
        "at = step * SIZE // 2000",
    ]
)
headers = st.one_of(
    st.builds("for _ in range({}):".format, marks),
    st.builds("while step < {}:".format, marks),
    st.builds(
        "for epoch in range({}):\n      for _ in range({}):".format,
        st.integers(2, 12),
        st.integers(25, 130),
    ),
)


@st.composite
def scripts(draw):
    lines = [
        "range(SIZE).index(at)",
        draw(bounded),
        "optimizer.step()",
        "step += 1",
        "count += 3",
        f"rate *= {draw(st.sampled_from([0.99, 0.999, 0.9995]))}",
        "seen.append(step)",
        "window.append(0.5)",
        "table[step] = step; visited.add(step); log.write('.')",
        "meter.add(step); tally.update([step % 7]); schedule.step()",
    ]
    lines += ["if step % PERIOD == 0:", "    rare += 1", "    window.clear()"]
    for test, action in draw(st.lists(st.tuples(tests, actions), min_size=1, max_size=3)):
        lines += [f"if {test}:", f"    {action}"]
    body = "".join(f"        {line}\n" for line in lines)
    text = f"{HEAD}    {draw(headers)}\n{body}    {draw(actions)}\nmain()\n"
    return text.replace("PERIOD", str(draw(periods))).replace("SIZE", str(draw(marks)))


@settings(max_examples=40)
@given(scripts())
def test_the_verdict_is_that_of_the_real_run(tmp_path_factory, text):
    path = tmp_path_factory.mktemp("loop") / "train.py"
    path.write_text(text)
    try:
        runpy.run_path(str(path))
        expected = "ok"
    except (KeyError, TypeError):
        expected = "failed"
    report = run_script(str(path))
    assert report.status == expected and report.coverage["complete"] == (expected == "ok"), (
        f"{text}\n{report}"
    )
