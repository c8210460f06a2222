import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from shapespec import Dim, InconclusiveError, ShapeSpecError, eval_shape, spec_of
from shapespec import ShapeDtypeStruct as S
from shapespec.core.dims import substitute

pytestmark = pytest.mark.filterwarnings("ignore:the result was checked only")

FUNCTIONS = {
    "shift": lambda x: x[:, 1:],
    "flatten": lambda x: x.flatten(0, 1),
    "scores": lambda x: (x @ x.mT).flatten(1),
    "join": lambda x: torch.cat([x[:, 0, 0], x[0, :, 0], x[0, :, 1]]),
    "stride": lambda x: x[:, ::3],
    "truncate": lambda x: x[:, :512],
    "pad": lambda x: F.pad(x, (0, 0, 0, -x.shape[1] % 64)),
    "convolve": lambda x: F.conv1d(x.mT, torch.ones(2, 4, 5), stride=2, padding=2).flatten(),
    "loop": lambda x: torch.stack([row.sum(0) for row in x]),
}


@pytest.mark.parametrize("fn", FUNCTIONS.values(), ids=FUNCTIONS)
def test_named_results_hold_at_sizes_that_were_not_tried(fn):
    result = eval_shape(fn, S(("B", "T", 4), "float32"), backend="torch")
    for sizes in ({"B": 2, "T": 33}, {"B": 3, "T": 700}):
        real = fn(torch.zeros(sizes["B"], sizes["T"], 4))
        assert tuple(substitute(size, sizes) for size in result.shape) == real.shape


def test_sampling_is_announced_and_concrete_sizes_are_exact():
    model = nn.Linear(4, 2)
    with pytest.warns(UserWarning, match="checked only at B="):
        assert eval_shape(model, S(("B", 4), "float32")) == S(("B", 2), "float32")
    with warnings.catch_warnings(action="error"):
        assert eval_shape(model, S((1 << 40, 4), "float32")) == S((1 << 40, 2), "float32")
    assert spec_of(model(torch.ones(3, 4))) == S((3, 2), "float32")


def test_a_module_on_the_meta_device_and_patches():
    side = Dim("H", min=16)
    model = nn.Sequential(nn.Conv2d(3, 8, 16, 16), nn.BatchNorm2d(8), nn.Flatten(2)).to("meta")
    result = eval_shape(model, S(("B", 3, side, side), "float32"))
    assert result == S(("B", 8, (side // 16) * (side // 16)), "float32")
    assert model[0].weight.is_meta


def test_errors_are_torchs_and_ours():
    with pytest.raises(RuntimeError, match="same dtype") as caught:
        eval_shape(nn.Linear(4, 2), S(("B", 4), "float64"))
    assert isinstance(caught.value, ShapeSpecError)
    with pytest.raises(RuntimeError, match="must match"):
        eval_shape(torch.add, S(("A",), "int32"), S(("B",), "int32"), backend="torch")


@pytest.mark.parametrize("fn", [torch.nonzero, lambda x: x.sum().item(), lambda x: bool(x.any())])
def test_values_are_never_made_up(fn):
    with pytest.raises(InconclusiveError):
        eval_shape(fn, S((3,), "float32"), backend="torch")


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: x[:, 2:],
        lambda x: x[:, :4],
        lambda x: x[:, -3:],
        lambda x: x[:, 2:5],
        lambda x: x[:2, 2:],
        lambda x: x[:, 2:].flatten(),
    ],
)
def test_named_results_hold_down_to_the_least_sizes(fn):
    result = eval_shape(fn, S(("B", "T"), "float32"), backend="torch")
    for rows in (1, 2, 3, 30):
        for columns in (1, 2, 3, 4, 5, 6, 100):
            assert result.subs(B=rows, T=columns).shape == fn(torch.zeros(rows, columns)).shape


def test_a_squeeze_that_drops_a_batch_of_one_needs_a_bound():
    with pytest.raises(InconclusiveError, match=r'Dim\("B", min=2\)'):
        eval_shape(torch.squeeze, S(("B", 1, 4), "float32"), backend="torch")
    many = S((Dim("B", min=2), 1, 4), "float32")
    assert eval_shape(torch.squeeze, many, backend="torch") == S(("B", 4), "float32")


def test_a_least_size_that_raises_is_named():
    with pytest.warns(UserWarning, match="raises at B=1 .Expected more than 1 value"):
        assert eval_shape(nn.BatchNorm1d(4), S(("B", 4), "float32")) == S(("B", 4), "float32")


def test_a_large_size_that_raises_is_named():
    positions = nn.Embedding(64, 4)
    with pytest.warns(UserWarning, match=r"raises at T=\d{4} .* 64 rows"):
        eval_shape(lambda x: positions(torch.arange(len(x))), S(("T",), "int64"), backend="torch")
