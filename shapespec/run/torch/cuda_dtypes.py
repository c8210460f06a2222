"""The dtypes for which CUDA has no kernel, although the CPU has one or says nothing of CUDA.

`python -m tests.run.torch.cuda_dtypes` compares these with torch's operator database.
"""

from __future__ import annotations

import torch

from shapespec.run.torch.operators import declare
from shapespec.run.torch.private import aten

_HALF = torch.float16, torch.bfloat16
_INTEGERS = torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64
_FLOAT8 = torch.float8_e4m3fn, torch.float8_e5m2

_LACKS: dict[tuple[torch.dtype, ...], str] = {
    _FLOAT8: """
        add sub mul div mm addmm bmm baddbmm convolution sum mean pow sqrt rsqrt exp neg normal
        uniform silu gelu relu native_layer_norm _softmax _log_softmax
    """,
    _HALF: """
        _ctc_loss linalg_cholesky_ex linalg_qr cholesky cholesky_inverse cholesky_solve geqrf ormqr
        linalg_inv_ex _linalg_det _linalg_slogdet _linalg_solve_ex linalg_solve_triangular
        triangular_solve _linalg_svd _linalg_eigh linalg_eig linalg_lstsq linalg_lu_factor_ex
        linalg_lu linalg_lu_solve linalg_householder_product linalg_ldl_factor_ex _cdist_forward
        _pdist_forward
    """,
    _INTEGERS: """
        upsample_bilinear2d upsample_bicubic2d _upsample_bilinear2d_aa _upsample_bicubic2d_aa
        convolution avg_pool2d avg_pool3d max_pool2d_with_indices max_pool3d_with_indices addbmm
        vdot
    """,
}


def _declare_all() -> None:
    lacking: dict[str, set[torch.dtype]] = {}
    for dtypes, names in _LACKS.items():
        for name in names.split():
            lacking.setdefault(name, set()).update(dtypes)
    for name, found in lacking.items():
        if (packet := getattr(aten, name, None)) is not None:
            declare(packet, cuda_lacks=frozenset(found))


_declare_all()
