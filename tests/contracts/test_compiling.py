from typing import Annotated, TypedDict

import pytest
import torch

from shapespec import Spec, check, checked
from shapespec.contracts import ContractError
from shapespec.contracts.compiling import run_when_compiling

Rows = Annotated[torch.Tensor, Spec("float[B, T]")]


class Batch(TypedDict):
    ids: Annotated[torch.Tensor, Spec("int[B, T+1] in 0..9 on cpu")]
    wide: Annotated[torch.Tensor, Spec("float[*b, 2*T] where T<=100")] | None


@checked
def step(x: "Later", batch: Batch, k: int = 2) -> Annotated[torch.Tensor, Spec("float[B, T//k]")]:
    return x[:, : x.shape[1] // k] * check({"x": x}, {"x": Spec("float[N, _]")})["N"]


Later = Rows


def arguments(length, rows=3):
    batch = {"ids": torch.zeros(rows, length + 1).long(), "wide": torch.zeros(2 * length)}
    return torch.ones(3, length), batch


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def test_checks_break_no_graph_and_fix_no_size():
    graphs = []
    compiled = torch.compile(step, fullgraph=True, backend=lambda g, _: graphs.append(g) or g)
    for length in (4, 6, 8, 10):
        assert torch.equal(compiled(*arguments(length)), torch.full((3, length // 2), 3.0))
    assert len(graphs) == 2  # one for the first size, and one for all others


def test_a_mismatch_is_raised_after_a_good_call():
    compiled = torch.compile(step, backend="eager")
    compiled(*arguments(4))
    with pytest.raises(ContractError, match="B=3"):
        compiled(*arguments(4, rows=2))


@pytest.mark.xfail(torch.__version__ < "2.13", reason="its compiler can't trace our message")
def test_the_compilers_error_carries_the_mismatch():
    compiled = torch.compile(step, fullgraph=True, backend="eager")
    with pytest.raises(Exception, match="its dtype is int64, not float"):
        compiled(torch.ones(3, 4).long(), {"ids": torch.ones(3, 5).long(), "wide": None})


def test_many_checked_functions_do_not_share_a_recompile_limit():
    def make(n):
        @checked
        def scale(x: Rows) -> Rows:
            return x * n

        return torch.compile(scale, fullgraph=True, backend="eager")

    assert [make(n)(torch.ones(1, 1)).item() for n in range(10)] == list(range(10))


def test_our_mark_is_the_one_that_torch_sets():
    assert vars(run_when_compiling(lambda: 0)) == vars(
        torch.compiler.assume_constant_result(lambda: 0)
    )
