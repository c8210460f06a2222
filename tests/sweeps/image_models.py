"""Train a spread of timm's models for two steps. None may get a finding about its axes.

python -m tests.sweeps.image_models [NAME ...]

Without names it takes the first model of each of timm's modules, so each is another architecture.
"""

import sys
import warnings
from collections import Counter

import timm
import torch

from shapespec import dry_run
from shapespec.run.axes.passes import ForwardPass
from shapespec.run.axes.safety import never_failing
from shapespec.run.kernel.session import current_session
from tests.sweeps.leaks import CODES


def train(name, passes):
    current_session().events.on(ForwardPass, lambda _: passes.append(name))
    model = timm.create_model(name).cuda().train()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    size = model.pretrained_cfg["input_size"]
    for _ in range(2):
        images, labels = torch.randn(6, *size, device="cuda"), torch.arange(6).cuda()
        torch.nn.functional.cross_entropy(model(images).flatten(1), labels).backward()
        optimizer.step()
        optimizer.zero_grad()


def outcome(name):
    passes = []
    report = dry_run(lambda: train(name, passes), max_memory="100TiB", late=False)
    if any(finding.code in CODES for finding in report.findings):
        return "flagged", report
    return "quiet" if passes and report.status == "ok" else "not checked", report


def main(names):
    warnings.simplefilter("ignore")
    never_failing.raises = True
    counts = Counter()
    for name in names or [timm.list_models(module=each)[0] for each in timm.list_modules()]:
        result, report = outcome(name)
        counts[result] += 1
        print(f"{name}: {result}", *(f"{f.code}: {f.message}" for f in report.findings), flush=True)
    print(f"timm {timm.__version__}: {dict(counts)}")
    return int(counts["flagged"] > 0)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
