import pytest
import torch

from tests.run.torch import cuda_dtypes, op_db, op_ranges


@pytest.mark.filterwarnings("ignore")
def test_a_slice_of_torchs_operator_database():
    for side, count in op_db.measure(("shapespec", "shapespec-large"), every=11).items():
        assert count["operators"] > 50 and count["errors"] > 20
        assert count["agree"] / count["operators"] >= 0.9, side
        assert count["raised"] / count["errors"] >= 0.9, side


@pytest.mark.filterwarnings("ignore")
def test_a_slice_of_the_dtypes_that_it_lists_for_cuda():
    pairs, refused, accepted = cuda_dtypes.measure(every=13)
    assert pairs > 400 and refused == [] and len(accepted) / pairs < 0.04


@pytest.mark.skipif(
    not torch.__version__.startswith("2.13"),
    reason="the operators without a range are listed for 2.13, and 2.9 crashes on a sample",
)
@pytest.mark.filterwarnings("ignore")
def test_every_operator_that_writes_integers_gives_a_range_that_holds_them():
    names = op_ranges.measure()
    assert names["wrong"] == [] and len(names["kept"]) > 250
    assert [name for name in names["lost"] if not name.startswith(op_ranges.WITHOUT_RANGE)] == []
