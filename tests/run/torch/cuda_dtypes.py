"""Agreement with the dtypes that torch's operator database lists for CUDA.

python -m tests.run.torch.cuda_dtypes [--every N]

An operator takes a dtype if each of its first samples runs. The database leaves out some pairs that
need a recent card, so a pair that it doesn't list is no proof of a refusal.
"""

import argparse
import warnings
from itertools import islice

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from shapespec.run.kernel.session import Session, activate
from shapespec.run.torch import private
from shapespec.run.torch.engine.layouts import layout_like
from shapespec.run.torch.engine.tensor import unknown
from shapespec.run.torch.installation import install_run
from tests.run.torch.op_db import GAVE_UP, samples_in

DTYPES = (torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)
DTYPES += (torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.complex64)
GPU = torch.device("cuda", 0)


def on_gpu(tensor):
    with private.plain_torch():
        return unknown(layout_like(tensor.contiguous(), GPU))


def samples_of(op, dtype):
    try:
        samples = list(islice(samples_in(op, dtype), 12))
    except Exception:
        return []
    firsts = [(x, next(iter(tree_leaves(x.input)), None)) for x in samples]
    dense = [(x, t) for x, t in firsts if torch.is_tensor(t) and t.layout is torch.strided]
    return [x for x, t in dense if t.numel() > 1 and "device" not in x.kwargs][:2]


def refusal(op, sample):
    first, args, kwargs = tree_map_only(
        torch.Tensor, on_gpu, (sample.input, sample.args, sample.kwargs)
    )
    try:
        op(first, *args, **kwargs)
    except Exception as error:
        return error
    return None


def measure(every=1):
    """The pairs that were compared, those wrongly refused, and those accepted but not listed."""
    from torch.testing._internal.common_methods_invocations import op_db

    pairs, refused, accepted = 0, [], []
    for op in op_db[::every]:
        if "attention" in op.name:  # its samples are large, and test_cuda_rules.py has its rules
            continue
        samples = {dtype: samples_of(op, dtype) for dtype in DTYPES}
        session = Session()
        with session.patches:
            activate(session)
            install_run(session)
            errors = {d: [refusal(op, x) for x in xs] for d, xs in samples.items() if xs}
        listed = op.supported_dtypes("cuda")
        if any(errors.get(torch.float32, ())) and torch.float32 in listed:
            continue  # its samples need an argument on the host
        for dtype, found in errors.items():
            if not any(isinstance(error, GAVE_UP) for error in found):
                pairs += 1
                if dtype in listed and all(found):
                    refused.append((op.full_name, dtype, str(found[0])[:80]))
                elif dtype not in listed and not any(found):
                    accepted.append((op.full_name, dtype, dtype in op.supported_dtypes("cpu")))
    return pairs, refused, accepted


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--every", type=int, default=1)
    warnings.simplefilter("ignore")
    pairs, refused, accepted = measure(parser.parse_args().every)
    for row in refused:
        print("refused", *row)
    for row in accepted:
        print("accepted", *row)
    print(f"of {pairs} pairs, {len(refused)} listed are refused, {len(accepted)} unlisted accepted")
