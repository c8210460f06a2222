"""A sharded checkpoint that is really there is checked against the model."""

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn

from tests.run.torch.helpers import clean, only_finding

pytestmark = pytest.mark.filterwarnings("ignore")


def test_its_counters_are_read_and_its_shapes_are_checked(tmp_path):
    def state(width, step):
        return {
            "model": nn.Linear(width, 16).state_dict(),
            "step": step,
            "seen": torch.tensor(step),
        }

    def resume(width):
        dcp.load(loaded := state(width, 0), dcp.FileSystemReader(tmp_path))
        assert loaded["step"] == loaded["seen"].item() == 7

    dcp.save(state(16, 7), checkpoint_id=tmp_path)
    clean(lambda: resume(16))
    finding = only_finding(lambda: resume(32))
    assert finding.severity == "error" and "Size mismatch" in finding.message
