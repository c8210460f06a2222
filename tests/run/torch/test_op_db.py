import pytest

from tests.run.torch import op_db


@pytest.mark.filterwarnings("ignore")
def test_a_slice_of_torchs_operator_database():
    for side, count in op_db.measure(("shapespec", "shapespec-large"), every=11).items():
        assert count["operators"] > 50 and count["errors"] > 20
        assert count["agree"] / count["operators"] >= 0.9, side
        assert count["raised"] / count["errors"] >= 0.9, side
