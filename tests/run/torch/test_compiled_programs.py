"""A dry run's errors, graphs, breaks and recompiles are those of real torch with `aot_eager`."""

import linecache
import logging
import re
from functools import partial

import pytest
import torch
import torch._dynamo

from shapespec import dry_run
from tests.run.torch import compiled_programs
from tests.run.torch.compiled_programs import FAULTY, HEALTHY

BREAK = re.compile(r"Graph break in user code at .*compiled_programs\.py:(\d+)")


def real_run(program):
    """Its error, and what torch counts and logs."""
    records, error = [], None
    handler = logging.Handler()
    handler.emit = lambda record: records.append(record.getMessage())
    torch.compiler.reset()
    torch._dynamo.utils.counters.clear()
    torch._logging.set_logs(graph_breaks=True, recompiles=True)
    logging.getLogger("torch._dynamo").addHandler(handler)
    try:
        program(partial(torch.compile, backend="aot_eager"), "cpu")
    except Exception as raised:
        error = raised
    finally:
        logging.getLogger("torch._dynamo").removeHandler(handler)
        torch._logging.set_logs()
        torch.compiler.reset()
    graphs = torch._dynamo.utils.counters["stats"]["unique_graphs"]
    breaks = {int(line) for text in records for line in BREAK.findall(text)}
    return error, (graphs, breaks, sum(text.startswith("Recompiling") for text in records))


def counts(report):
    found = report.compile
    return found["graphs"], {each["line"] for each in found["breaks"]}, len(found["recompiles"])


@pytest.mark.parametrize("program", HEALTHY, ids=lambda program: program.__name__)
def test_a_healthy_program_is_counted_as_torch_counts_it(program):
    error, expected = real_run(program)
    assert error is None
    report = dry_run(lambda: program(torch.compile, "cuda"), protect_files=False)
    assert report.status == "ok" and "not checked" not in report.to_text(verbose=True), report
    assert counts(report) == expected


@pytest.mark.parametrize("program", FAULTY, ids=lambda program: program.__name__)
def test_a_faulty_program_fails_on_its_line(program):
    error, (graphs, _, recompiles) = real_run(program)
    assert error is not None
    report = dry_run(lambda: program(torch.compile, "cuda"), protect_files=False)
    (finding,) = (each for each in report.findings if each.severity == "error")
    assert finding.file == compiled_programs.__file__
    assert linecache.getline(finding.file, finding.line).endswith("# here\n"), report
    assert finding.code == "compile-error" or "shape_error" in program.__name__, report
    assert counts(report)[::2] == (graphs, recompiles)
