"""The range of each integer result in torch's operator database, against the real values.

python -m tests.run.torch.op_ranges [--every N]

Each input is unknown, and an integer one has the range of its real values. An operator and its
in-place variant must give a range that holds the real result.
"""

import argparse
import warnings
from itertools import islice

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from shapespec.run.kernel.events import Bounds, Evidence
from shapespec.run.torch import private
from shapespec.run.torch.engine.layouts import is_integral
from shapespec.run.torch.engine.runtime import current
from shapespec.run.torch.engine.tensor import bounds_of
from tests.run.torch.op_db import abstract, samples_in

SAMPLES = 6  # of each operator
# Their results are random, uninitialised, or read from outside their input.
WITHOUT_ORACLE = ("empty", "as_strided", "resize", "geometric", "multinomial")
# Their results may overflow, or are LAPACK's pivots, hashes or casts of floats.
WITHOUT_RANGE = ("prod", "scatter_reduce.prod", "masked.cumprod", "linalg.vander", "hash_tensor")
WITHOUT_RANGE += ("lu", "linalg.lu", "linalg.ldl", "linalg.cholesky", "linalg.inv", "linalg.solve")
WITHOUT_RANGE += ("frexp", "linspace", "masked.logsumexp", "nn.functional.bilinear")
WITHOUT_RANGE += ("addbmm",)  # in place, it may resize its input first


def integers_of(function, sample, convert):
    first, args, kwargs = tree_map_only(
        torch.Tensor, convert, (sample.input, sample.args, sample.kwargs)
    )
    found = tree_leaves(function(first, *args, **kwargs))
    tensors = [x for x in found if isinstance(x, torch.Tensor) and x.layout is torch.strided]
    return [x for x in tensors if is_integral(x.dtype) and x.numel()]


def real_cases(op):
    dtype = torch.int64 if torch.int64 in op.supported_dtypes("cpu") else torch.float32
    if dtype not in op.supported_dtypes("cpu") or any(x in op.name for x in WITHOUT_ORACLE):
        return
    for sample in islice(samples_in(op, dtype), SAMPLES):
        for function in filter(None, (op.op, op.inplace_variant)):
            try:
                results = integers_of(function, sample, torch.clone)
            except Exception:
                continue
            if not results and sample.input is not None and dtype != torch.int64:
                return
            if results:
                yield (
                    function,
                    sample,
                    [(int(x.numpy().min()), int(x.numpy().max())) for x in results],
                )


def faults_of(op):
    """ "lost" or "wrong" for each result without a range that holds it, and else "kept"."""
    cases = list(real_cases(op))
    if not cases:
        return
    with abstract() as (convert, reset):
        current.run.reads_values = False  # nothing is drawn, so only the rules can know a range

        def with_range(tensor):
            reset()
            made = convert(tensor)
            with private.plain_torch():
                if (bounds := bounds_of(tensor)) is not None:
                    made.abstract_state[1].bounds = Bounds(*bounds[:2], Evidence.PRESENT)
            return made

        for function, sample, real in cases:
            try:
                results = integers_of(function, sample, with_range)
            except Exception:  # `op_db.py` measures these
                continue
            for result, (low, high) in zip(results, real, strict=True):
                with private.plain_torch():
                    bounds = bounds_of(result)
                if bounds is None:
                    yield "lost"
                else:
                    holds = bounds.low <= low and high <= bounds.high
                    is_sure = bounds.evidence == Evidence.PRESENT and "rand" not in op.name
                    yield "kept" if (bounds[:2] == (low, high) if is_sure else holds) else "wrong"


def measure(every=1):
    """The names of the operators, by their worst result."""
    from torch.testing._internal.common_methods_invocations import op_db

    names = {"wrong": [], "lost": [], "kept": []}
    for op in op_db[::every]:
        found = set(faults_of(op))
        for worst in [each for each in names if each in found][:1]:
            names[worst].append(op.full_name)
    return names


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--every", type=int, default=1)
    warnings.simplefilter("ignore")
    for outcome, found in measure(parser.parse_args().every).items():
        print(outcome, len(found), *(found if outcome != "kept" else ()))
