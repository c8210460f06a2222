"""A sharded checkpoint that is really there is checked against the model."""

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint import planner_helpers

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


class Described(torch.Tensor):
    """It tells a sharded checkpoint where its part lies, and has no operators."""

    def __new__(cls, part):
        own = torch.Tensor._make_wrapper_subclass(cls, part.shape)
        own.part = part
        return own

    def __create_write_items__(self, name, value):
        return [planner_helpers._create_write_item_for_tensor(name, self.part)]

    def __create_chunk_list__(self):
        return [planner_helpers._create_chunk_from_tensor(self.part)]

    def __get_tensor_shard__(self, index):
        return self.part

    @classmethod
    def __torch_dispatch__(cls, *args, **kwargs):
        raise NotImplementedError


@pytest.mark.parametrize("is_real", [True, False])
def test_a_sharded_checkpoint_takes_a_tensor_that_only_describes_its_part(is_real, tmp_path):
    def save():
        dcp.save({"weight": Described(torch.ones(4)), "step": 7}, checkpoint_id=tmp_path / "last")

    def load():
        state = {"weight": (weight := Described(torch.zeros(4))), "step": 0}
        dcp.load(state, checkpoint_id=tmp_path / "last")
        assert state["step"] == 7 and state["weight"] is weight

    if is_real:
        save()
        load()
    clean(load if is_real else lambda: (save(), load()))
