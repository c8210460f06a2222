"""Small training scripts, written from a few lines each."""

import linecache
import textwrap

from shapespec.run.driver.scripts import run_script

HEAD = """\
import os, time, torch
from torch.utils.data import DataLoader, TensorDataset
model = torch.nn.Linear(4, 4).cuda()
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
def train(x=None):
    loss = model(torch.ones(2, 4).cuda() if x is None else x.cuda()).sum()
    loss.backward()
    optimizer.step(), optimizer.zero_grad()
    return loss
def wrong():
    return model(torch.ones(2, 5).cuda())  # FAULT
def loader(batches):
    return DataLoader(TensorDataset(torch.ones(2 * batches, 4)), batch_size=2)
"""


def run(folder, body, head=HEAD, **options):
    path = folder / "train.py"
    path.write_text(head + textwrap.dedent(body))
    return run_script(str(path), **options)


def fault(report):
    """The message of a report's only finding, which is on a marked line."""
    (found,) = report.findings
    assert report.status == "failed" and "# FAULT" in linecache.getline(found.file, found.line)
    return found.message


def is_unconfirmed(report):
    codes = [found.code for found in report.findings]
    return (report.status, codes, report.coverage["complete"]) == ("ok", ["unconfirmed"], False)


def unreached_text(report):
    lines = ((b["file"], n) for b in report.unreached for n in range(b["line"], b["end_line"] + 1))
    return "".join(linecache.getline(*line) for line in lines)
