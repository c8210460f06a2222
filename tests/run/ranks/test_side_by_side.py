"""The table of a hang ends with the calls at which the ranks part."""

import pytest

from shapespec.report.findings import Report
from shapespec.report.locations import Location
from shapespec.run.kernel.events import Collective, Group
from shapespec.run.ranks.matching import compare_communication
from shapespec.run.ranks.outcomes import RankOutcome
from shapespec.run.ranks.side_by_side import side_by_side

WORLD = Group((0, 1))


def call(name, step, peer=None, **more):
    return Collective(name, WORLD, (), "", Location("job.py", 1), step, peer=peer, **more)


def exchanges(rank, steps):
    return [call(("send", "recv")[rank], step, 1 - rank) for step in range(steps)]


def large_transfers(rank):
    return [call(x, 7, 1 - rank, blocks=False, waits_in_line=1 << 30) for x in ("send", "recv")]


@pytest.mark.parametrize(
    ("calls", "last"),
    [
        (lambda rank: [call("barrier", n) for n in range(9 - rank)], [("barrier", 8), None]),
        (
            lambda rank: [*exchanges(rank, 7), call("recv", 7, 1 - rank), call("barrier", 8)],
            [("recv with rank 1", 7), ("recv with rank 0", 7)],
        ),
        (
            lambda rank: [*exchanges(rank, 7), *large_transfers(rank)],
            [("send with rank 1", 7), ("send with rank 0", 7)],
        ),
    ],
)
def test_the_last_row(calls, last):
    outcomes = [RankOutcome(rank, Report(), calls(rank)) for rank in (0, 1)]
    (hang,) = compare_communication(outcomes)
    ends = [each["calls"][each["parts_at"] :] for each in side_by_side(outcomes, hang)]
    assert [[(x["what"], x["step"]) for x in end] for end in ends] == [[x] * bool(x) for x in last]
