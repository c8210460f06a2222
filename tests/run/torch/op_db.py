"""Agreement with real CPU torch over its operator database, with all values unknown.

python -m tests.run.torch.op_db [--every N] [--verbose] [SIDE ...]

An operator agrees if each of its samples gives the real shapes and dtypes. An error input counts
if it raises, and "inconclusive" does not count as raising.
"""

import argparse
import warnings
from collections import Counter
from contextlib import contextmanager
from unittest import mock

import torch
from torch._subclasses import fake_tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from shapespec import InconclusiveError, analyses
from shapespec.run.kernel.session import Session, activate
from shapespec.run.torch import private
from shapespec.run.torch.engine import dispatch, planning
from shapespec.run.torch.engine.blocks import Block
from shapespec.run.torch.engine.layouts import CPU, layout_like
from shapespec.run.torch.engine.tensor import wrap
from shapespec.run.torch.installation import install_run

GAVE_UP = (
    InconclusiveError,
    fake_tensor.DataDependentOutputException,
    fake_tensor.DynamicOutputShapeException,
    fake_tensor.UnsupportedOperatorException,
    fake_tensor.UnsupportedFakeTensorException,
)


@contextmanager
def abstract():
    blocks = {}

    def convert(tensor):
        with private.plain_torch():
            if tensor.layout is not torch.strided:
                raise InconclusiveError("sparse")
            storage = tensor.untyped_storage()
            block = blocks.setdefault(storage._cdata, Block(storage.nbytes(), CPU))
            return wrap(layout_like(tensor, CPU), block, tensor.storage_offset())

    session = Session()
    with session.patches:
        activate(session)
        analyses.install(session)
        install_run(session)
        yield convert, blocks.clear


@contextmanager
def abstract_as_if_large():
    """What tensors too large to be tried on a real kernel get."""
    limits = {"MAX_PROBED": -1, "MAX_CONFIRMED": -1}
    fresh_cache = mock.patch.dict(dispatch._plans, clear=True)
    with mock.patch.multiple(planning, **limits), fresh_cache, abstract() as side:
        yield side


@contextmanager
def fake():
    with fake_tensor.FakeTensorMode(allow_non_fake_inputs=True) as mode:
        yield mode.from_tensor, lambda: None


SIDES = {"shapespec": abstract, "shapespec-large": abstract_as_if_large, "FakeTensorMode": fake}


def run(op, sample, convert=lambda tensor: tensor):
    given = sample.input, sample.args, sample.kwargs
    first, args, kwargs = tree_map_only(torch.Tensor, convert, given)
    result = op(first, *args, **kwargs)
    return [(tuple(x.shape), x.dtype) for x in tree_leaves(result) if isinstance(x, torch.Tensor)]


def samples_in(op, dtype):
    """`op.sample_inputs` spends most of its time in `inspect.stack`."""
    torch.manual_seed(0)
    return op.sample_inputs_func(op, "cpu", dtype, False)


def real_outcomes(op):
    """The samples with their real results, and the error inputs that really raise."""
    supported = op.supported_dtypes("cpu")
    dtype = torch.float32 if torch.float32 in supported else min(supported, key=str, default=None)
    samples, errors = [], []
    for sample in samples_in(op, dtype) if dtype else ():
        try:
            samples.append((sample, run(op, sample, torch.clone)))
        except Exception:
            continue
    for error in op.error_inputs_func(op, "cpu") if op.error_inputs_func else ():
        try:
            run(op, error.sample_input)
        except Exception:
            errors.append(error.sample_input)
    return samples, errors


def attempt(op, sample, convert, reset):
    reset()
    try:
        return run(op, sample, convert)
    except Exception as error:
        return error


def measure(sides=("shapespec",), every=1, log=lambda *_: None):
    from torch.testing._internal.common_methods_invocations import op_db

    counts = {side: Counter() for side in sides}
    for op in op_db[::every]:
        samples, errors = real_outcomes(op)
        for side, count in counts.items():
            with SIDES[side]() as tools:
                results = ((attempt(op, sample, *tools), real) for sample, real in samples)
                wrong = next((pair for pair in results if pair[0] != pair[1]), None)
                outcomes = [attempt(op, sample, *tools) for sample in errors]
            raised = [isinstance(x, Exception) and not isinstance(x, GAVE_UP) for x in outcomes]
            count.update(operators=bool(samples), agree=bool(samples) and wrong is None)
            count.update(errors=len(errors), raised=sum(raised))
            count.update(gave_up=wrong is not None and isinstance(wrong[0], GAVE_UP))
            if wrong:
                log(side, op.full_name, f"got {wrong[0]!r:.200}, expected {wrong[1]!r:.80}")
            if not all(raised):
                missed = errors[raised.index(False)].summary()
                log(side, op.full_name, f"{raised.count(False)} did not raise: {missed:.250}")
    return counts


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sides", nargs="*", default=list(SIDES))
    parser.add_argument("--every", type=int, default=1)
    parser.add_argument("--verbose", action="store_true")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    verbose = {"log": print} if options.verbose else {}
    for side, n in measure(options.sides, options.every, **verbose).items():
        print(
            f"{side}: {n['agree']} of {n['operators']} operators agree "
            f"({n['agree'] / n['operators']:.1%}; {n['gave_up']} more are inconclusive), "
            f"{n['raised']} of {n['errors']} error inputs raise ({n['raised'] / n['errors']:.1%})"
        )
