"""Which dtypes each operator of torch's database takes, on its first samples."""

import re
from functools import partial

import torch
from torch.utils._pytree import tree_map_only

from shapespec.run.kernel.session import Session, activate
from shapespec.run.torch.installation import install_run
from tests.run.torch.cuda_dtypes import DTYPES, refusal, samples_of
from tests.run.torch.op_db import GAVE_UP
from tests.sides import DIED, error_of, in_processes

PARTS = 30


def operators(part):
    """Importing the database starts CUDA, so each process does that for itself."""
    from torch.testing._internal.common_methods_invocations import op_db

    return [op for op in op_db[part::PARTS] if not re.search("attention|jiterator", op.name)]


def real(part):
    def run(op, sample):
        given = sample.input, sample.args, sample.kwargs
        first, args, kwargs = tree_map_only(torch.Tensor, lambda x: x.contiguous().cuda(), given)
        op(first, *args, **kwargs)
        torch.cuda.synchronize()

    found = {}
    for op in operators(part):
        for dtype in DTYPES:
            found[op.full_name, dtype] = [error_of(run, op, x) for x in samples_of(op, dtype)]
        if error_of(torch.cuda.synchronize):  # an assert on the device has ended this process's use
            return {key: errors for key, errors in found.items() if key[0] != op.full_name}
    return found


def dry(part):
    found = {}
    for op in operators(part):
        samples, session = {dtype: samples_of(op, dtype) for dtype in DTYPES}, Session()
        with session.patches:
            activate(session)
            install_run(session)
            for dtype, each in samples.items():
                errors = [refusal(op, x) for x in each]
                if not any(isinstance(error, GAVE_UP) for error in errors):
                    found[op.full_name, dtype] = [error and str(error)[:100] for error in errors]
    return found


def compare(gpu):
    theirs, ours = (
        {
            key: errors
            for found in in_processes([partial(side, part) for part in range(PARTS)], 15)
            if found != DIED
            for key, errors in found.items()
        }
        for side in (real, dry)
    )
    pairs = sorted((key for key in theirs.keys() & ours.keys() if theirs[key]), key=str)
    refused = [key for key in pairs if all(ours[key]) and not any(theirs[key])]
    accepted = [key for key in pairs if all(theirs[key]) and not any(ours[key])]
    for key in refused:
        print("wrongly refused", *key, ours[key][0])
    for key in accepted:
        print("wrongly accepted", *key, theirs[key][0])
    print(
        f"of {len(pairs)} pairs, {len(refused)} wrongly refused, {len(accepted)} wrongly accepted"
    )
