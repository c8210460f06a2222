"""A page of each kind, from real commands, and a browser to look at them with."""

import json
import os
import re
import shutil
import subprocess
from urllib.parse import unquote

import numpy as np

from shapespec import Finding, Report
from shapespec.cli.main import main
from shapespec.report.html import page

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
HOSTILE = "</script><img src=x onerror=alert(1)>"
LONG = "pixel_values_of_the_second_camera_after_resizing_and_normalising_them_twice"

TRAINING = f"""
import argparse, torch
from torch import nn
from torch.utils.data import DataLoader
parser = argparse.ArgumentParser()
parser.add_argument("--batch-size", type=int, default=4)
size = parser.parse_args().batch_size
model = nn.Sequential(nn.Linear(8, 1 << 16), nn.ReLU(), nn.Linear(1 << 16, 3)).cuda()
optimizer = torch.optim.AdamW(model.parameters())
schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 14)
def loader(count):
    return DataLoader([{{"{LONG}": torch.rand(5, 8)}} for _ in range(count)], 4)
def loss_of(batch):
    features_of_every_patch_in_every_picture = batch["{LONG}"].cuda()
    return model(features_of_every_patch_in_every_picture.repeat(size, 1, 1)).square().mean()
train_loader, val_loader = loader(27), loader(4)
for epoch in range(2):
    for batch in train_loader:
        loss_of(batch).backward()
        optimizer.step(), schedule.step(), optimizer.zero_grad()
    with torch.no_grad():
        losses = [loss_of(batch) for batch in val_loader]
    if epoch > 5:
        torch.save(model.state_dict(), "last.pt")
"""
HANG = f"""
import torch, torch.distributed as dist
dist.init_process_group("nccl")
rank = dist.get_rank()
torch.cuda.set_device(rank)
model = torch.nn.Sequential(torch.nn.Linear(8, 64), torch.nn.Linear(64, 3)).cuda()
optimizer = torch.optim.Adam(model.parameters())
for step, batch in enumerate(torch.utils.data.DataLoader([{{"{HOSTILE}": torch.ones(8)}}] * 32, 4)):
    model(batch["{HOSTILE}"].cuda()).sum().backward()
    optimizer.step()
    optimizer.zero_grad()
    if step == 5 and rank == 1:
        dist.all_reduce(torch.ones(1).cuda())  # {HOSTILE}
    if step == 5 and rank == 2:
        dist.broadcast(torch.ones(1024, 1024, 3).cuda(), 0)
    dist.barrier()
"""
CHECKED = f"""
from typing import Annotated
import numpy as np
from shapespec import Spec
Rows = Annotated[np.ndarray, Spec("float32[B, T]")]
def {LONG}(x: Rows) -> Annotated[np.ndarray, Spec("int8[B]")]:
    return x
"""
COMMANDS = {
    "run": "run train.py --gpu a100",
    "fit": "fit train.py --gpu t4 --no-late -- --batch-size {}",
    "shapes": "shapes train.py",
    "hang": "run hang.py --ranks 3 --gpu a100",
    "check": "check checked.py",
    "inspect": f"inspect {LONG}.npy",
}


def write_pages(folder):
    """Each is NAME.html, with NAME.json beside it. `folder` is the working directory."""
    for name, text in {"train": TRAINING, "hang": HANG, "checked": CHECKED}.items():
        (folder / f"{name}.py").write_text(text)
    np.save(folder / f"{LONG}.npy", np.zeros((2, 3), np.float32))
    for name, line in COMMANDS.items():
        command, *rest = line.split()
        main([command, "--html", f"{name}.html", "--json", f"{name}.json", *rest])
    (folder / "long.py").write_text("x = torch.ones(2, 3)\n" * 3100)
    (folder / "crowded.html").write_text(page(crowded(folder)))


def stored(path):
    """The report that a JSON file holds."""
    data = json.loads(path.read_text())
    del data["version"], data["status"]
    findings = [Finding(**each) for each in data.pop("findings")]
    return Report(findings, *map(data.pop, ("assumptions", "peak_bytes", "summary")), data)


def crowded(folder):
    """The run's report, with more of everything than a page shows."""
    report, long = stored(folder / "run.json"), str(folder / "long.py")
    report.findings = [Finding("warning", "float-mask", LONG * 2, long, n + 1) for n in range(205)]
    report.findings.append(Finding("error", "exception", "the only error", long, 3000))
    spec = {"file": long, "name": "x", "spec": f"float32[B, {LONG}]", "varying": {"B": "2 or 4"}}
    reason = {"file": long, "line": 7, "reason": f"Data-dependent branching on {LONG}"}
    chosen = [{"ranks": [0, 1023], "why": "the first and the last"}]
    report.details |= {
        "shapes": [{**spec, "line": n + 1} for n in range(3100)],
        "compile": {"graphs": 2, "breaks": [reason], "recompiles": [reason] * 3},
        "ranks": {"world_size": 1024, "run": [0, 1023], "groups": [], "chosen": chosen},
    }
    return report


def browse(path, *flags):
    """What Chromium prints for this page."""
    usual = "headless disable-gpu no-first-run disable-background-networking disable-sync"
    usual += " disable-component-update disable-quic allow-file-access-from-files"
    usual += " no-sandbox" * (hasattr(os, "geteuid") and os.geteuid() == 0)
    flags = *usual.split(), f"user-data-dir={path.parent}/profile", *flags
    command = [CHROMIUM, *(f"--{flag}" for flag in flags), path.as_uri()]
    return subprocess.run(command, capture_output=True, text=True, timeout=120).stdout


def evaluate(folder, frames, function):
    """The results of a JavaScript function of a document, for each page and width in `frames`."""
    markup = "".join(
        f'<iframe src="{name}.html" width="{width}"></iframe>' for name, width in frames
    )
    (driver := folder / "driver.html").write_text(
        f"<title>no result</title>{markup}<script>onload = () => {{"
        "const documents = [...document.querySelectorAll('iframe')].map(x => x.contentDocument);"
        f"document.title = encodeURIComponent(JSON.stringify(documents.map({function})));"
        "};</script>"
    )
    title = re.search("<title>(.*?)</title>", browse(driver, "dump-dom"))[1]
    return dict(zip(frames, json.loads(unquote(title)), strict=True))
