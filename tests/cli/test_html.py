import json
import os
import re
import shutil
import subprocess

import pytest

from shapespec import Finding, Report
from shapespec.cli.main import main
from shapespec.report.html import page

HOSTILE = "</script><img src=x onerror=alert(1)>"
JOB = f"""
import torch, torch.distributed as dist
dist.init_process_group("nccl")
torch.cuda.set_device(dist.get_rank())
model = torch.nn.Sequential(torch.nn.Linear(8, 64), torch.nn.Linear(64, 3)).cuda()
optimizer = torch.optim.Adam(model.parameters())
for batch in torch.utils.data.DataLoader([{{"{HOSTILE}": torch.ones(8)}}] * 12, 4):
    model(batch["{HOSTILE}"].cuda()).sum().backward()
    optimizer.step()
    optimizer.zero_grad()
    dist.barrier()
if dist.get_rank():
    dist.all_reduce(torch.ones(1).cuda())  # {HOSTILE}
"""


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    folder = tmp_path_factory.mktemp("html")
    (folder / "job.py").write_text(JOB)
    words = ["--ranks", "2", "--gpu", "a100", "--html", str(folder / "page.html")]
    assert main(["shapes", str(folder / "job.py"), *words]) == 1
    return folder / "page.html"


def test_it_has_each_section_and_needs_no_network(written):
    text = written.read_text()
    titles = set(re.findall("<h2>(.*?)</h2>", text))
    assert titles >= {"Findings", "Collectives", "Memory", "Cost", "Modules", "Loaders", "Shapes"}
    assert "<mark>all_reduce" in text and "<mark>nothing more" in text
    assert not re.search(r"https?:|url\(|<link", text) and "default-src 'none'" in text


def test_the_users_text_stays_text(written):
    assert "<img" not in written.read_text() and "&lt;img" in written.read_text()
    finding = Finding("error", HOSTILE, HOSTILE, f'"{HOSTILE}', 1, (HOSTILE,), HOSTILE)
    assert "<img" not in page(Report([finding], [HOSTILE], 0, HOSTILE, {}, {HOSTILE: [HOSTILE]}))


def test_a_report_of_any_size_gives_a_small_page():
    blocks = [{"file": __file__, "line": 1, "end_line": n} for n in range(50_000)]
    report = Report(assumptions=["x" * 5000] * 5000, details={"unreached": blocks})
    assert len(page(report)) < 1 << 20


def test_one_file_is_not_both_reports(tmp_path):
    with pytest.raises(SystemExit):
        main(["check", "--json", str(tmp_path / "a"), "--html", str(tmp_path / "a")])


DRIVER = """<iframe width="360"></iframe><script>
const frame = document.querySelector("iframe");
frame.onload = () => {
  const inner = frame.contentDocument, chart = inner.getElementById("chart"), seen = [];
  const look = () => seen.push(inner.querySelector("figcaption > :not([hidden])").textContent);
  chart.focus();
  look();
  inner.activeElement.dispatchEvent(new KeyboardEvent("keydown", {key: "Home"}));
  look();
  chart.dispatchEvent(new PointerEvent("pointermove", {clientX: 150}));
  look();
  const root = inner.documentElement, fits = root.scrollWidth <= root.clientWidth;
  document.title = JSON.stringify([new Set(seen).size, fits, inner.images.length]);
};
frame.src = "page.html";
</script>"""


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")
def test_in_a_browser(written):
    """The chart follows the keys and the pointer, and a narrow window needs no sideways scroll."""
    (driver := written.with_name("driver.html")).write_text(DRIVER)
    flags = "headless disable-gpu no-first-run disable-background-networking disable-sync dump-dom"
    flags += " disable-component-update disable-quic allow-file-access-from-files"
    flags += " no-sandbox" * (os.geteuid() == 0) + f" user-data-dir={written.parent}/profile"
    command = ["chromium", *(f"--{flag}" for flag in flags.split()), driver.as_uri()]
    shown = subprocess.run(command, capture_output=True, text=True, timeout=120).stdout
    assert json.loads(re.search("<title>(.*?)</title>", shown)[1]) == [3, True, 0]
