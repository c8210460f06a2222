"""One call of an operator that computes with a sparse tensor.

On known values the real kernel runs. Otherwise a miniature of the call gives the errors and the
results' shapes and dtypes, and tells whether a sparse result has the indices of an operand. Where
it has new ones, the kernel runs once more, on the true indices and narrow values.
"""

from __future__ import annotations

import math
import re
from typing import Any, NamedTuple

import torch

from shapespec.run.torch.engine import factories, probing
from shapespec.run.torch.engine.blocks import Block, may_be_known
from shapespec.run.torch.engine.layouts import CPU, contiguous, is_integral, layout, layout_like
from shapespec.run.torch.engine.operators import Args, Kwargs, Operator
from shapespec.run.torch.engine.parameters import notice_trainable
from shapespec.run.torch.engine.planning import unsupported
from shapespec.run.torch.engine.runtime import thread
from shapespec.run.torch.engine.tensor import (
    AbstractTensor,
    ensure_block,
    holding,
    is_known,
    map_tensors,
    state_of,
    tensors_in,
    unknown,
    values_of,
    wrap,
)
from shapespec.run.torch.private import aten
from shapespec.run.torch.rules.placement import device_for
from shapespec.run.torch.rules.strictness import dtype_error
from shapespec.run.torch.sparse.probing import Outline, Scale, is_small, miniature, outline
from shapespec.run.torch.sparse.tensor import (
    Parts,
    SparseTensor,
    as_part,
    is_sparse,
    parts_of,
    with_tensors,
    wrap_sparse,
)
from shapespec.run.torch.values import recording
from shapespec.run.torch.values.drawing import as_drawn, draw

_MAX_REAL = 1 << 26  # elements that a real kernel may be given, to find a result's indices
_CACHE_LIMIT = 4096
_CPU_ONLY_LIMIT = re.compile(r"\bCPU\b|MKL|_cpu")
_PRODUCTS = aten.mm, aten.addmm, aten._sparse_addmm
_HALF_NAMES = {torch.float16: "Half", torch.bfloat16: "BFloat16"}


class _Result(NamedTuple):
    """What a miniature tells of one returned tensor."""

    outline: Outline
    is_written: bool = False  # it is the argument that the operator writes to
    indices_of: int | None = None  # the position of the operand whose indices it has
    is_flipped: bool = False  # ... with their rows in reverse order
    is_view: bool = False  # ... on the same memory


_results: dict[str, object] = {}


def is_real(tensor: torch.Tensor) -> bool:
    return not isinstance(tensor, AbstractTensor) and is_known(tensor) and not tensor.requires_grad


def copy_indices(part: torch.Tensor, device: torch.device) -> AbstractTensor:
    """Nothing writes to indices, so a copy shares the values, at any size, or how to draw them."""
    if is_known(part):
        return holding(values_of(part), device)
    geometry, source, offset = state_of(part)
    block = Block(source.nbytes, device)
    block.node, block.bounds = recording.view_of_contents(part).node, source.bounds
    return wrap(layout(geometry.shape, geometry.strides, geometry.dtype, device), block, offset)


def drawn(tensor: torch.Tensor) -> torch.Tensor:
    return draw(tensor, "the entries of a sparse or jagged tensor", is_size=True)


class SparseCall:
    def __init__(self, operator: Operator, args: Args, kwargs: Kwargs) -> None:
        self._operator = operator
        self._given = {**dict(zip(operator.arguments, args, strict=False)), **kwargs}
        self._tensors = list(tensors_in(self._given))
        self._operands = [parts_of(x) if is_sparse(x) else x for x in self._tensors]
        self._dense = [x for x in self._operands if not isinstance(x, Parts)]
        self._sparse = [x for x in self._operands if isinstance(x, Parts)]
        self._stored = [*self._dense, *(x for parts in self._sparse for x in parts.tensors)]
        self._written = next(tensors_in([self._given.get(x) for x in operator.written]), None)
        self._device = self._find_device()
        trained = [x for x in self._tensors if x.requires_grad]
        for tensor in trained:
            if not isinstance(tensor, (AbstractTensor, SparseTensor)):
                notice_trainable(tensor)
        self._is_exact = not trained and all(map(is_known, self._stored))
        on_host = self._device.type in ("cpu", "meta") and all(map(is_real, self._stored))
        self.is_real = not any(isinstance(x, SparseTensor) for x in self._tensors) and (
            operator.is_view or (on_host and not trained and not thread.in_autograd)
        )

    def _find_device(self) -> torch.device:
        def stand_in(operand: torch.Tensor | Parts) -> object:
            where = operand.values if isinstance(operand, Parts) else operand
            return contiguous(tuple(operand.shape), where.dtype, where.device)

        operator = self._operator
        if operator.takes_device and thread.target is not None:
            return thread.target
        if not self._tensors:
            return thread.backward_device or CPU
        layouts = self._arguments(map(stand_in, self._operands))
        return device_for(operator, layouts, strict=not thread.in_autograd)

    def _arguments(self, operands: Any, scale: Scale | None = None) -> Kwargs:
        """The call's arguments, with others in place of its tensors."""
        supply = iter(operands)
        arguments: Kwargs = map_tensors(lambda _: next(supply), self._given)
        if self._operator.takes_device:
            arguments["device"] = CPU
        if scale is not None and "size" in arguments:
            arguments["size"] = scale.down(arguments["size"])
        return arguments

    def run(self) -> Any:
        if thread.in_autograd:
            thread.backward_device = self._device
        self._check_gpu_dtypes()
        if not self._can_shrink():
            return self.at_full_size()
        results = self._ask_miniature()
        found: list[_Result] = []
        map_tensors(found.append, results, _Result)
        if not found and self._written is None:  # a number that follows from the values
            return self.at_full_size()
        outlines = [x.outline for x in found if x.outline.layout is torch.strided]
        sizes = [(math.prod(x.shape), x.dtype) for x in outlines]
        sizes += [(x.values.numel(), x.values.dtype) for x in self._sparse]
        if self._is_exact and all(may_be_known(*size) for size in sizes):
            return self.at_full_size()
        with_new_indices = None
        if any(x.outline.layout is not torch.strided and x.indices_of is None for x in found):
            with_new_indices = iter(self._find_indices())
        built = map_tensors(lambda x: self._build(x, with_new_indices), results, _Result)
        return built if self._operator.result_count else None

    def _check_gpu_dtypes(self) -> None:
        """The CPU multiplies a COO matrix by a dense one in half precision, and CUDA does not."""
        if self._operator.base in _PRODUCTS and self._device.type == "cuda" and self._dense:
            for parts in self._sparse:
                name = _HALF_NAMES.get(parts.values.dtype)
                if name and parts.layout is torch.sparse_coo and parts.nnz:
                    raise dtype_error(
                        f"\"addmm_sparse_cuda\" not implemented for '{name}'",
                        'multiply in float32, inside torch.autocast("cuda", enabled=False)',
                    )

    def _can_shrink(self) -> bool:
        names = self._operator.integer_arguments - {"size"}
        numbers: list[int] = []
        map_tensors(numbers.append, [self._given.get(name) for name in names], int)
        layouts = torch.sparse_csr, torch.sparse_csc
        return (
            all(map(is_small, numbers))
            and self._operator.base not in (aten.cat, aten._to_sparse_bsr, aten._to_sparse_bsc)
            and not self._given.get("blocksize")
            and all(
                x.layout is torch.sparse_coo or (x.layout in layouts and x.dense_start == 2)
                for x in self._sparse
            )
        )

    def _scale(self, kept: Any = ()) -> Scale:
        shapes = [*(x.shape for x in self._operands), self._given.get("size", ())]
        return Scale((size for shape in shapes for size in shape), kept)

    def _ask_miniature(self) -> Any:
        outlines = [outline(x) for x in self._operands]
        settings = map_tensors(lambda _: float, self._arguments(outlines), float)
        key = f"{self._operator.overload} {settings}"
        if key not in _results:
            if len(_results) >= _CACHE_LIMIT:
                _results.clear()
            scale = self._scale()
            inputs = [miniature(x, scale) for x in outlines]
            before = [parts_of(x) if is_sparse(x) else None for x in inputs]
            if self._written is not None:  # its indices may be rewritten where they are
                before = [x and with_tensors(x, [y.clone() for y in x.tensors]) for x in before]
            result = self._call_kernel(inputs, scale)
            _results[key] = map_tensors(lambda x: self._explain(x, inputs, before, scale), result)
        return _results[key]

    def _call_kernel(self, inputs: list[torch.Tensor], scale: Scale | None = None) -> Any:
        """An operator that returns nothing gives what it wrote."""
        operator, arguments = self._operator, self._arguments(inputs, scale)
        try:
            result = operator.op(**arguments)
        except Exception as error:
            message = str(error).partition(" This could be because")[0]
            message = scale.reword(message) if scale else message
            if self._device.type == "cuda":
                message = re.sub(r"(?<=[a-z])CPU'", "CUDA'", message)
                is_dtype = "Could not run" not in message and probing.says_nothing_about(
                    self._device, error
                )
                if is_dtype or _CPU_ONLY_LIMIT.search(message):
                    unsupported(f"only a GPU can tell whether {operator} takes these: {message}")
            raise type(error)(message) from None
        return result if operator.result_count else [arguments[x] for x in operator.written]

    def _explain(
        self,
        result: torch.Tensor,
        inputs: list[torch.Tensor],
        before: list[Parts | None],
        scale: Scale,
    ) -> _Result:
        parts = parts_of(result) if is_sparse(result) else None
        described = outline(parts or result)._replace(shape=scale.up(result.shape))
        found = _Result(described, self._written is not None and any(result is x for x in inputs))
        has_index_operand = any(is_integral(x.dtype) and x.dim() for x in self._dense)
        if parts is None or len(self._sparse) != 1 or has_index_operand:
            return found
        position, source = next((i, x) for i, x in enumerate(before) if x is not None)
        if sorted(source.shape) != sorted(parts.shape) or len(source.indices) != len(parts.indices):
            return found
        pairs = list(zip(source.indices, parts.indices, strict=True))
        if all(a.dtype == b.dtype and torch.equal(a, b) for a, b in pairs) and source.nnz > 1:
            is_view = source.values.data_ptr() == parts.values.data_ptr()
            return found._replace(indices_of=position, is_view=is_view)
        if all(torch.equal(a.flip(0), b) for a, b in pairs) and source.nnz > 1:
            return found._replace(indices_of=position, is_flipped=True)
        return found

    def _real_operands(self, scale: Scale) -> list[torch.Tensor]:
        """With the true indices, and ones for the values that can't decide any."""

        def real(operand: torch.Tensor | Parts) -> torch.Tensor:
            if isinstance(operand, Parts):
                indices = [drawn(x).clone() for x in operand.indices]
                shape = scale.down(operand.shape)
                dense = shape[operand.dense_start :]
                stored = operand.values.shape[: operand.values.dim() - len(dense)]
                self._require_room(math.prod((*stored, *dense)))
                values = factories.ones((*stored, *dense), dtype=operand.values.dtype)
                return with_tensors(operand._replace(shape=shape), [*indices, values]).real()
            is_source = not self._sparse and not thread.in_autograd  # a gradient has no zeros
            if is_source or (is_integral(operand.dtype) and operand.dim() == 1):
                return drawn(operand)
            return factories.ones((), dtype=operand.dtype).expand(scale.down(operand.shape))

        self._require_room(sum(x.numel() for parts in self._sparse for x in parts.indices))
        return [real(operand) for operand in self._operands]

    def _require_room(self, elements: int) -> None:
        if elements > _MAX_REAL:
            unsupported(f"{self._operator} is not followed on sparse tensors of this size")

    def _find_indices(self) -> list[torch.Tensor]:
        kept = [size for x in self._sparse for size in x.shape[: x.dense_start]]
        kept += [len(x) for x in self._dense if is_integral(x.dtype) and x.dim() == 1]
        scale = self._scale([*kept, *self._given.get("size", ())])
        return list(tensors_in(self._call_kernel(self._real_operands(scale), scale)))

    def _build(self, result: _Result, with_new_indices: Any) -> torch.Tensor:
        described, device = result.outline, self._device
        real: Any = None if with_new_indices is None else next(with_new_indices)
        if described.layout is torch.strided:
            if result.is_written:
                return self._overwritten(described.shape)
            return unknown(contiguous(described.shape, described.dtype, device))
        source = parts_of(real) if result.indices_of is None else self._operands[result.indices_of]
        assert isinstance(source, Parts)
        dense = described.shape[described.dense_start :]
        stored = source.values.shape[: source.values.dim() - len(source.shape) + source.dense_start]
        geometry = contiguous((*stored, *dense), described.dtype, device)
        is_same = result.is_written and result.indices_of is not None and not result.is_flipped
        if result.is_view or is_same:
            tensors = list(map(as_part, source.tensors))
            if is_same:
                ensure_block(tensors[-1]).forget()
        else:
            indices = [self._flipped(x) if result.is_flipped else x for x in source.indices]
            if result.indices_of is None:
                tensors = [self._new_indices(x) for x in indices]
            else:
                tensors = [copy_indices(x, device) for x in indices]
            tensors.append(unknown(geometry))
        is_coalesced = source.is_coalesced if result.indices_of is None else described.is_coalesced
        parts = Parts(described.layout, described.shape, (), tensors[-1], is_coalesced)
        parts = with_tensors(parts, tensors)
        return self._rewritten(parts) if result.is_written else wrap_sparse(parts)

    def _new_indices(self, real: torch.Tensor) -> AbstractTensor:
        """They are exact unless a draw had a say in them."""
        deciding = [x for x in self._stored if is_integral(x.dtype) or not self._sparse]
        return (holding if all(map(is_known, deciding)) else as_drawn)(real, self._device)

    def _flipped(self, indices: torch.Tensor) -> torch.Tensor:
        flipped = drawn(indices).flip(0)
        return flipped if is_known(indices) else as_drawn(flipped, self._device)

    def _overwritten(self, shape: tuple[int, ...]) -> torch.Tensor:
        assert self._written is not None
        if self._written.shape != shape:
            unsupported(f"{self._operator} resizes its output for a sparse operand")
        ensure_block(self._written).forget()
        return self._written

    def _rewritten(self, parts: Parts) -> torch.Tensor:
        tensor = self._written
        assert tensor is not None
        if isinstance(tensor, SparseTensor) and tensor.shape == parts.shape:
            tensor.parts = parts
            return tensor
        before = parts_of(tensor)
        pairs = zip(before.indices, parts.indices, strict=True)
        if tensor.shape != parts.shape or not all(torch.equal(a, drawn(b)) for a, b in pairs):
            unsupported(f"{self._operator} is not followed in place on this sparse tensor")
        ensure_block(before.values).forget()  # a real tensor, whose values are now out of date
        return tensor

    def prepare_real_write(self) -> None:
        for position, operand in enumerate(self._operands):
            if self._tensors[position] is not self._written:
                continue
            if isinstance(operand, Parts):  # other tensors may share its indices
                indices = tuple(values_of(x).clone() for x in operand.indices)
                self._operands[position] = operand._replace(indices=indices)
                operand = operand.values
            recording.before_real_write(ensure_block(operand))

    def at_full_size(self) -> Any:
        """On the true values if all are known, or else on the true indices."""
        if self._is_exact:
            self.prepare_real_write()
            inputs = [x.real() if isinstance(x, Parts) else values_of(x) for x in self._operands]
        else:
            self._require_room(sum(x.numel() for x in self._dense))
            inputs = self._real_operands(Scale(()))
            inputs = [x if is_sparse(x) else x.clone() for x in inputs]

        def part(real: torch.Tensor) -> torch.Tensor:
            geometry = layout_like(real, self._device)
            return holding(real, self._device) if self._is_exact else unknown(geometry)

        def abstract(real: torch.Tensor) -> torch.Tensor:
            is_written = self._written is not None and any(real is x for x in inputs)
            if not is_sparse(real):
                if not is_written:
                    return real if self._is_exact and self._device == CPU else part(real)
                assert self._written is not None
                return self._written if self._is_exact else self._overwritten(tuple(real.shape))
            parts = parts_of(real)
            if self._is_exact and self._device == CPU and not is_written:
                return real
            indices = [self._new_indices(x) for x in parts.indices]
            parts = with_tensors(parts, [*indices, part(parts.values)])
            return self._rewritten(parts) if is_written else wrap_sparse(parts)

        result = map_tensors(abstract, self._call_kernel(inputs))
        return result if self._operator.result_count else None
