import linecache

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
