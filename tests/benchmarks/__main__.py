"""`python -m tests.benchmarks [TOPIC ...]`: shapespec beside each peer, as a Markdown table."""

import sys
from importlib import import_module
from pathlib import Path

from tests.benchmarks.harness import measure


def cost(value, unit):
    if unit:
        return f"{value:,.0f} {unit}" if value >= 100 else f"{value:.3g} {unit}"
    scale, name = next(s for s in ((1, "s"), (1e-3, "ms"), (0, "µs")) if value >= s[0])
    return f"{value / (scale or 1e-6):.3g} {name}"


def main(wanted):
    files = sorted(Path(__file__).parent.glob("bench_*.py"))
    topics = [file.stem.removeprefix("bench_") for file in files]
    if unknown := set(wanted) - set(topics):
        sys.exit(f"no topic {', '.join(sorted(unknown))}; there are {', '.join(topics)}")
    print("| Work | Peer | Ours | Theirs | Ratio | Target |\n|---|---|---|---|---|---|")
    missed = 0
    for topic in wanted or topics:
        for row in import_module(f"tests.benchmarks.bench_{topic}").comparisons():
            ours, theirs = measure(row)
            short = row.target is not None and theirs / ours < row.target
            missed += short
            target = "" if row.target is None else f"{row.target:.3g}x{' MISSED' * short}"
            costs = cost(ours, row.unit), cost(theirs, row.unit), f"{theirs / ours:.2f}x"
            print("|", " | ".join((row.work, row.peer, *costs, target)), "|", flush=True)
    return int(missed > 0)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
