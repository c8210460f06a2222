import contextlib
import html
import json
import re
from pathlib import Path

import pytest

from shapespec import Finding, Report
from shapespec.cli.main import main
from shapespec.report.html import page
from tests.cli.pages import CHROMIUM, COMMANDS, HOSTILE, evaluate, stored, write_pages

in_a_browser = pytest.mark.skipif(not CHROMIUM, reason="needs Chromium")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    with contextlib.chdir(folder := tmp_path_factory.mktemp("html")):
        write_pages(folder)
    return folder


def markup(folder, name):
    return (folder / f"{name}.html").read_text()


def words(text, element="body"):
    inner = re.search(f"<{element}[^>]*>(.*?)</{element}>", text, re.DOTALL)[1]
    return " ".join(html.unescape(re.sub("<[^>]*>", " ", inner)).split())


def test_it_has_each_section_and_needs_no_network(folder):
    text = markup(folder, "run")
    titles = set(re.findall("<h2>(.*?)</h2>", text))
    assert titles >= {"Memory", "Modules", "Cost", "Learning rate", "Samples", "Loaders"}
    assert not re.search(r"https?:|url\(|<link", text) and "default-src 'none'" in text
    for fact in ("train_loader trained 27 0 0", "val_loader 1 batch ", "B is 3 to 4"):
        assert fact in words(text)


def test_each_page_names_its_command_and_card(folder):
    for name, line in COMMANDS.items():
        command, rest = line.split(" ", 1)
        assert re.search(
            f"shapespec {command} .* {re.escape(rest)}", words(markup(folder, name), "header")
        )
    assert "Card NVIDIA A100-SXM4-80GB, with 79.2 GiB" in words(markup(folder, "run"), "header")
    assert "Card None was named" in words(markup(folder, "shapes"), "header")


def test_fit_begins_with_its_answer(folder):
    text, data = markup(folder, "fit"), json.loads((folder / "fit.json").read_text())
    assert words(text, "h1") == f"ok --batch-size {data['largest']} is the largest that fits"
    assert "Tesla T4, with 14.7 GiB" in words(text, "header")
    for trial in data["trials"]:
        assert (trial["needed_bytes"] <= data["limit_bytes"]) == (trial["outcome"] == "fits")
    pairs = re.findall(r"([\d.,]+ \w*B) of ([\d.,]+ \w*B)", words(text, "table"))
    assert len(pairs) == len(data["trials"]) and all(a != b for a, b in pairs)


def test_a_hang_ends_at_the_marked_row(folder):
    text = markup(folder, "hang")
    *before, last = re.findall("<tr.*?</tr>", re.search("<tbody>.*?</tbody>", text)[0])
    assert re.findall(r"<mark>(\w+)", last) == ["barrier", "all_reduce", "broadcast"]
    assert len(before) == 4 and "mark" not in "".join(before) and "after 6 steps" in last
    assert "Ranks ran 3 of 3" in words(text) and not re.search("not run|alone", words(text))


def test_the_peak_has_one_line_and_the_chart_names_its_phases(folder):
    text, memory = markup(folder, "run"), json.loads((folder / "run.json").read_text())["memory"]
    assert re.findall(r"</svg><span>(\w+)", text) == ["forward", "backward", "update"]
    lines = re.findall(r"peak(?:,| .{0,25},) at train.py:(\d+)", words(text), re.IGNORECASE)
    assert lines == [str(memory["line"])] * 2 and "Sorted by memory at the peak" in text


def test_the_error_comes_first_and_cuts_are_announced(folder):
    text = markup(folder, "crowded")
    assert "the only error" in re.search("<article.*?</article>", text)[0]
    for notice in ("Not shown: 6 more warnings", "first 3,000 of 3,100 lines", "100 more lines"):
        assert notice in words(text)
    for fact in ("ranks 0, 1023: the first and the last", "Graph break", "(3 times)"):
        assert fact in words(text)


def test_the_users_text_stays_text(folder):
    assert "<img" not in markup(folder, "hang") and "&lt;img" in markup(folder, "hang")
    finding = Finding("error", HOSTILE, HOSTILE, f'"{HOSTILE}', 1, (HOSTILE,), HOSTILE)
    details = {"command": HOSTILE, "gpu": {"name": HOSTILE, "memory_bytes": 1}}
    assert "<img" not in page(
        Report([finding], [HOSTILE], 0, HOSTILE, details, {HOSTILE: [HOSTILE]})
    )


def test_a_report_of_any_size_gives_a_small_page():
    blocks = [{"file": __file__, "line": 1, "end_line": n} for n in range(50_000)]
    text = page(Report(assumptions=["x" * 5000] * 5000, details={"unreached": blocks}))
    assert len(text) < 1 << 20 and "49,800 more blocks" in text and "4,800 more lines" in text


def test_a_stored_report_of_an_earlier_release_is_shown():
    report = stored(Path(__file__).with_name("hang_of_0_2_0.json"))
    assert "<mark>all_reduce" in page(report) and 'id="chart"' in page(report)
    assert report.to_text(verbose=True).splitlines()[-1].startswith("failed: ")
    assert "ranks: ran 3 of 3" in str(report)


def test_one_file_is_not_both_reports(tmp_path):
    with pytest.raises(SystemExit):
        main(["check", "--json", str(tmp_path / "a"), "--html", str(tmp_path / "a")])


# Text is clipped if it leaves the window, its cell, or anything that hides or scrolls its overflow.
CLIPPED = """(page) => {
  for (const each of page.querySelectorAll("details")) each.open = true;
  const root = page.documentElement, range = page.createRange(), clipped = [];
  const holds = (element) =>
    element.matches("td, th, pre, .phase") ||
    page.defaultView.getComputedStyle(element).overflowX !== "visible";
  const texts = page.createTreeWalker(page.body, NodeFilter.SHOW_TEXT);
  let seen = 0;
  while (texts.nextNode()) {
    range.selectNodeContents(texts.currentNode);
    const text = range.getBoundingClientRect(), boxes = [{left: 0, right: root.clientWidth}];
    if (!text.width) continue;
    seen += 1;
    for (let up = texts.currentNode.parentElement; up !== root; up = up.parentElement) {
      if (holds(up)) boxes.push(up.getBoundingClientRect());
    }
    const leaves = (box) =>
      text.left < box.left - 1 || text.right > box.right + 1 || text.bottom > box.bottom + 1;
    if (boxes.some(leaves)) clipped.push(texts.currentNode.data);
  }
  return {seen, clipped: clipped.slice(0, 5), scrolls: root.scrollWidth > root.clientWidth};
}"""


@in_a_browser
def test_no_text_is_clipped(folder):
    unwrapped = markup(folder, "shapes").replace("white-space: pre-wrap", "overflow: auto")
    (folder / "unwrapped.html").write_text(unwrapped)
    frames = [(name, width) for name in (*COMMANDS, "crowded") for width in (400, 1280)]
    results = evaluate(folder, [*frames, ("unwrapped", 400)], CLIPPED)
    assert results.pop(("unwrapped", 400))["clipped"]  # so the measure works
    assert {key: x for key, x in results.items() if x["clipped"] or x["scrolls"]} == {}
    assert all(each["seen"] > 5 for each in results.values())


MOVES = """(page) => {
  const chart = page.getElementById("chart"), seen = [];
  const look = () => seen.push(page.querySelector("figcaption > :not([hidden])").textContent);
  look();
  chart.dispatchEvent(new KeyboardEvent("keydown", {key: "Home"}));
  look();
  const clientX = chart.lastChild.getBoundingClientRect().left + 1;
  chart.dispatchEvent(new PointerEvent("pointermove", {clientX}));
  look();
  return [new Set(seen).size, Number(chart.getAttribute("aria-valuenow"))];
}"""


@in_a_browser
def test_the_chart_follows_the_keys_and_the_pointer(folder):
    timeline = json.loads((folder / "run.json").read_text())["memory"]["timeline"]
    update = [moment["phase"] for moment in timeline].index("update")
    assert evaluate(folder, [("run", 400)], MOVES) == {("run", 400): [3, update]}
