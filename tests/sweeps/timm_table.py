"""`shapespec fit` and the step time beside timm's published runs on an RTX 3090.

    python -m tests.sweeps.timm_table TABLE.csv [--rows 110] [--calibrate]

The table is `results/benchmark-train-amp-nchw-pt112-cu113-rtx3090.csv` of timm, which must be
installed. A hash of each model's name puts its row in one of two halves: `--calibrate` fits the
constants of `run/kernel/speeds.py` on one, and the figures are those of the other.
"""

import argparse
import csv
import statistics
import warnings
import zlib
from unittest import mock

import numpy as np
import torch

from shapespec import dry_run
from shapespec.report.gpus import GPUS
from shapespec.run.driver.fitting import Trial, search
from shapespec.run.kernel import speeds

CARD = "rtx3090"
SERIES = [512, 384, 256, 192, 128, 96, 64, 48, 32, 24, 16, 12, 8, 6, 4, 3, 2, 1]


def train(name, size, batch):
    """What timm's benchmark times."""
    import timm

    model = timm.create_model(name).cuda().train()
    optimizer = torch.optim.SGD(model.parameters(), 1e-4, momentum=0.9, nesterov=True)
    images = torch.randn(batch, 3, size, size, device="cuda")
    for _ in range(2):
        optimizer.zero_grad(set_to_none=False)  # the default of torch 1.12
        with torch.autocast("cuda", torch.float16):
            scores = model(images)
            scores = scores[0] if isinstance(scores, tuple) else scores
            labels = torch.zeros(batch, dtype=torch.long, device="cuda")
            torch.nn.functional.cross_entropy(scores, labels).backward()
        optimizer.step()


def run(row, batch):
    report = dry_run(lambda: train(row["model"], int(row["train_img_size"]), batch), gpu=CARD)
    needed = report.peak_bytes + report.details.get("memory", {}).get("reserve_bytes", 0)
    outcome = "fits" if report.status == "ok" else "fails"
    return Trial(batch, "too large" if needed > GPUS[CARD].memory else outcome, needed, report)


def rows_of(path, half):
    import timm

    timm.layers.set_fused_attn(False)  # torch 1.12 had none
    with open(path, newline="", encoding="utf-8-sig") as file:
        rows = sorted(csv.DictReader(file), key=lambda row: zlib.crc32(row["model"].encode()))
    return [
        row
        for row in rows
        if zlib.crc32(row["model"].encode()) % 2 == half
        and timm.is_model(row["model"])
        and int(row["train_batch_size"]) in SERIES
    ]


def is_the_same_model(row, trial):
    """Some names have since been given to another model."""
    if "cost" not in trial.report.details:
        return False
    return abs(trial.report.memory["parameters"] / 4e6 / float(row["param_count"]) - 1) < 0.05


def compare(rows, count):
    errors, inside, runs = [], [], []
    for row in rows:
        batch = int(row["train_batch_size"])
        if not is_the_same_model(row, trial := run(row, batch)):
            print(row["model"], "left out", flush=True)
            continue
        errors.append(trial.report.cost["step_seconds"] * 1000 / float(row["train_step_time"]) - 1)
        fit = search(lambda number, row=row: run(row, number), GPUS[CARD].memory)
        largest = fit.largest.number if fit.largest else 0
        # timm never tried more than 512.
        inside.append(
            batch <= largest < (SERIES[SERIES.index(batch) - 1] if batch < 512 else np.inf)
        )
        runs.append(len(fit.trials))
        print(row["model"], batch, largest, inside[-1], runs[-1], f"{errors[-1]:+.0%}", flush=True)
        if len(errors) == count:
            break
    print(f"{len(errors)} rows: the largest batch is right for {statistics.mean(inside):.0%}")
    print(f"in a median of {statistics.median(runs):g} runs, and at most {max(runs)}")
    print(f"the median error of the step time is {statistics.median(map(abs, errors)):.1%}")


def calibrate(rows, count):
    from scipy.optimize import least_squares

    steps = []
    for row in rows[:count]:
        with mock.patch.object(speeds, "step_seconds", wraps=speeds.step_seconds) as timed:
            if is_the_same_model(row, run(row, int(row["train_batch_size"]))):
                steps.append((timed.call_args.args[:3], float(row["train_step_time"]) / 1000))

    def errors(shares):
        shares = speeds.Efficiency(*shares)
        return [np.log(speeds.step_seconds(*step, shares) / seconds) for step, seconds in steps]

    best = least_squares(errors, speeds.CALIBRATED, bounds=(0.001, 1), loss="soft_l1", f_scale=0.1)
    print(speeds.Efficiency(*best.x.round(3).tolist()), f"from {len(steps)} rows")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table")
    parser.add_argument("--rows", type=int, default=110)
    parser.add_argument("--calibrate", action="store_true")
    given = parser.parse_args()
    warnings.simplefilter("ignore")
    (calibrate if given.calibrate else compare)(rows_of(given.table, given.calibrate), given.rows)
