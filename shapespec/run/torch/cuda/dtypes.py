"""The dtypes for which CUDA has no kernel, although the CPU has one or says nothing of CUDA.

`python -m tests.run.torch.cuda_dtypes` compares these with torch's operator database.
"""

from __future__ import annotations

import torch

from shapespec.run.torch.engine.layouts import dtype_text
from shapespec.run.torch.engine.operators import Kwargs, Operator, declare, rule
from shapespec.run.torch.private import aten
from shapespec.run.torch.rules.strictness import dtype_error

_HALF = torch.float16, torch.bfloat16
_INTEGERS = torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64
_FLOAT8 = torch.float8_e4m3fn, torch.float8_e5m2
# Special functions, each with the endings of its members' names.
_FAMILIES = (
    *((f"{shifted}chebyshev_polynomial_", "t u v w") for shifted in ("", "shifted_")),
    *(("bessel_", "j0 j1 y0 y1"), ("modified_bessel_", "i0 i1 k0 k1")),
    *(("scaled_modified_bessel_", "k0 k1"), ("hermite_polynomial_", "h he")),
    *(("laguerre_polynomial_", "l"), ("legendre_polynomial_", "p")),
)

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
        bitwise_not bitwise_and bitwise_or bitwise_xor bitwise_left_shift bitwise_right_shift lcm
        gcd igamma igammac angle polar special_zeta special_ndtri special_log_ndtr special_erfcx
        special_airy_ai special_spherical_bessel_j0
    """
    + " ".join(f"special_{stem}{end}" for stem, ends in _FAMILIES for end in ends.split()),
    (torch.bool,): "histc",
    (torch.bool, *_INTEGERS, torch.complex64): """
        native_dropout native_dropout_backward segment_reduce
    """,
    (torch.complex64, torch.complex128): "scatter_reduce soft_margin_loss",
    (*_HALF, torch.float32, torch.float64): """
        histogram _histogramdd_bin_edges _histogramdd_from_bin_cts _histogramdd_from_bin_tensors
    """,
    _INTEGERS: """
        upsample_bilinear2d upsample_bicubic2d _upsample_bilinear2d_aa _upsample_bicubic2d_aa
        convolution avg_pool2d avg_pool3d max_pool2d_with_indices max_pool3d_with_indices addbmm
        vdot _trilinear
    """,
}
_ADDED_IN_2_14 = {"angle": _HALF, "polar": (torch.float16,)}


@rule("cuda_check", aten.scatter_reduce)
def _check_scatter_reduce(_: Operator, arguments: Kwargs) -> None:
    dtype, reduction = arguments["self"].dtype, arguments["reduce"]
    if dtype is torch.bool and reduction != "sum" and arguments["index"].numel:
        raise dtype_error(f"CUDA can't scatter {dtype_text(dtype)} with the reduction {reduction}")


def _declare_all() -> None:
    lacking: dict[str, set[torch.dtype]] = {}
    for dtypes, names in _LACKS.items():
        for name in names.split():
            lacking.setdefault(name, set()).update(dtypes)
    if torch.__version__ >= "2.14":
        for name, dtypes in _ADDED_IN_2_14.items():
            lacking[name].difference_update(dtypes)
    for name, found in lacking.items():
        if (packet := getattr(aten, name, None)) is not None:
            declare(packet, cuda_lacks=frozenset(found))


_declare_all()
