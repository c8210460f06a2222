import linecache
import traceback

import torch
from torch import nn

from shapespec import dry_run


def clean(job, **options):
    report = dry_run(job, **options)
    assert report.findings == [], str(report)
    return report


def only_finding(job, **options):
    report = dry_run(job, **options)
    assert len(report.findings) == 1, str(report)
    return report.findings[0]


def source_of(finding):
    return linecache.getline(finding.file, finding.line)


def computed(*shape, device="cuda"):
    """A tensor whose values come from weights."""
    return nn.Parameter(torch.zeros(shape, device=device)) * 1


def outcome(case, device):
    """What a case returns, without the values, or the type of its error and the line it is on."""

    def spec(value):
        if isinstance(value, (list, tuple)):
            return [spec(item) for item in value]
        if not isinstance(value, torch.Tensor):
            return value
        assert value.device.type == device
        if value.is_nested:
            return "nested", value.dim(), spec(value.values()), value.offsets().tolist()
        facts = tuple(value.shape), value.dtype, value.layout, value.requires_grad
        if value.is_sparse:  # how a sum orders and merges its entries depends on their strides
            entries = sorted(set(map(tuple, value._indices().T.tolist())))
            return *facts, entries, value._values().shape[1:], value.is_coalesced()
        return facts if value.layout is torch.strided else (*facts, value.values().shape)

    return spec(case(device))


def assert_agrees(case, device):
    """A dry run gives what real CPU torch gives, or fails on the same line."""
    try:
        expected = outcome(case, "cpu")
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        line = [frame.lineno for frame in frames if frame.filename == case.__code__.co_filename][-1]
        finding = only_finding(lambda: outcome(case, device))
        assert (finding.severity, finding.line) == ("error", line), f"{finding}\nreal: {error}"
        return finding
    found = []
    clean(lambda: found.append(outcome(case, device)))
    assert found == [expected]
    return None
