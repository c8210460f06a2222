"""Pins the private API that shapespec.run.loaders.torch.private uses."""

import inspect
import multiprocessing

import pytest
from torch.utils.data import DataLoader

from shapespec.run.kernel.patches import Patches
from shapespec.run.loaders.torch import private


def test_a_copy_has_its_own_indices_and_workers():
    loader = DataLoader(range(8), 2, num_workers=1, persistent_workers=True)
    before = set(multiprocessing.active_children())
    batches = iter(private.copy_of(loader, [[7, 1]] * 9, sum))
    assert next(batches) == 8 and loader._iterator is None
    private.stop_workers(batches)
    assert set(multiprocessing.active_children()) <= before


def test_a_collator_of_ours_fetches_its_own_samples():
    class Fetching:
        def fetch(self, dataset, indices):
            return [dataset[indices[0]]]

    with Patches() as patches:
        private.let_collators_fetch(patches, Fetching)
        assert list(DataLoader("abcd", 2, collate_fn=Fetching())) == [["a"], ["c"]]
        assert private.in_one_worker(DataLoader("abcd"), lambda: [7]) == [7]


def test_an_error_is_raised_again_with_its_type():
    try:
        raise IndexError("first")
    except IndexError:
        again = private.reraiser()
    with pytest.raises(IndexError, match=r"(?s)Caught IndexError in DataLoader worker.*first"):
        again()


def test_lightning_s_loops():
    lightning = pytest.importorskip("lightning")
    from lightning.pytorch.loops import fetchers, training_epoch_loop

    loop = training_epoch_loop._TrainingEpochLoop
    assert list(inspect.signature(loop._should_check_val_fx).parameters) == ["self", "data_fetcher"]
    assert callable(loop._should_check_val_epoch)
    assert {"done", "length"} <= set(vars(fetchers._DataFetcher()))
    assert lightning.pytorch.utilities.CombinedLoader([[]], "sequential")._mode == "sequential"
