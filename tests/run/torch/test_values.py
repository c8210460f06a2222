"""Values that are computed from real data alone stay exact."""

import gc
import weakref

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.run.torch.helpers import clean, computed


def test_masks_from_real_data_are_exact():
    def job():
        ids = torch.tensor([[5, 0, 0], [1, 2, 0]]).cuda()
        mask = ids != 0
        assert not mask.all() and mask.sum(1).tolist() == [1, 2]
        assert computed(2, 3, 4)[mask].shape == (3, 4) and len(ids.unique()) == 4
        assert computed(2, 3).masked_select(mask).shape == (3,)
        assert computed(2).repeat_interleave(mask.sum(1)).shape == (3,)
        assert computed(9)[: mask.sum()].shape == (3,)

    assert clean(job).assumptions == []


EDITS = {
    "row": lambda x: x[0].add_(1),
    "column": lambda x: x.T[1].mul_(2),
    "mask": lambda x: x.__setitem__(x > 3, 0),
    "index": lambda x: x.__setitem__([1, 0], x.clone()),
    "transpose": lambda x: x.t_().t_(),
    "axes": lambda x: x.unsqueeze_(0).squeeze_(0),
    "bytes": lambda x: x.view(torch.uint8)[:, 0].fill_(7),
    "out": lambda x: torch.cumsum(x.clone(), 1, out=x),
    "data": lambda x: x.data[1:].neg_(),
}


@settings(max_examples=25)
@given(st.lists(st.sampled_from(list(EDITS)), max_size=6))
def test_writes_reach_every_view(names):
    def run(device):
        base = torch.arange(8, device=device)
        view = base[2:].view(2, 3)
        for name in names:
            EDITS[name](view)
        return base.tolist(), view.tolist()

    seen = []
    clean(lambda: seen.append(run("cuda")))
    assert seen == [run("cpu")]


@pytest.mark.parametrize("device", ["cuda", "cpu"])
@pytest.mark.parametrize("rows", [4, 4096])
def test_the_batches_of_earlier_steps_are_freed(rows, device):
    def job():
        model = torch.nn.Sequential(torch.nn.Linear(512, 4), torch.nn.BatchNorm1d(4)).to(device)
        optimizer, arrays = torch.optim.SGD(model.parameters(), 0.1), []
        for _ in range(12):
            array = np.ones((rows, 512), np.float32)
            arrays.append(weakref.ref(array))
            model(torch.from_numpy(array).to(device)).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
        gc.collect()
        assert sum(each() is not None for each in arrays) <= 3

    clean(job)
