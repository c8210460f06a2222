"""The abstract tensor: a CPU tensor without memory to C++, on any device to Python."""

from __future__ import annotations

import copy
import inspect
import weakref
from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import Any, ClassVar

import torch

from shapespec.core.errors import InconclusiveError, UnsupportedError
from shapespec.run.kernel.events import Bounds, Evidence
from shapespec.run.torch import private
from shapespec.run.torch.engine import factories
from shapespec.run.torch.engine.blocks import Block, annotate, annotation_of
from shapespec.run.torch.engine.exact_types import StandsIn, metaclass_for
from shapespec.run.torch.engine.layouts import CPU, Layout, is_integral, layout, layout_like
from shapespec.run.torch.engine.runtime import NewWeight, current, thread
from shapespec.run.values.graph import POSITIVE_WEIGHT, Source

State = tuple[Layout, Block, int]  # the last is the storage offset

_MAX_SCALES, _LEAST_SCALE = 1 << 12, 1e-12
_is_inference, _in_inference_mode = torch.Tensor.is_inference, torch.is_inference_mode_enabled
_C_DATA = vars(private.TensorBase)["data"]


class AbstractTensor(torch.Tensor, metaclass=StandsIn):
    abstract_state: State
    # Set by the modules that build on this one.
    run_op: ClassVar[Callable[..., Any]]
    rebuild: ClassVar[Callable[..., Any]]
    set_values: ClassVar[Callable[..., torch.Tensor | None]]

    __torch_function__ = private.no_torch_function

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, op: object, types: object, args: object = (), kwargs: object = None
    ) -> Any:
        require_a_run()
        return AbstractTensor.run_op(op, types, args, kwargs)

    @property
    def device(self) -> torch.device:  # type: ignore[override]
        return self.abstract_state[0].device

    # Asked through the function mode, each of these would cost ten times as much.
    @property
    def shape(self) -> torch.Size:  # type: ignore[override]
        return self.abstract_state[0].size

    @property
    def dtype(self) -> torch.dtype:  # type: ignore[override]
        return self.abstract_state[0].dtype

    def dim(self) -> int:
        return len(self.abstract_state[0].shape)

    @property
    def is_cuda(self) -> bool:  # type: ignore[override]
        return self.device.type == "cuda"

    @property
    def is_cpu(self) -> bool:  # type: ignore[override]
        return self.abstract_state[0].on_host

    def get_device(self) -> int:
        return -1 if self.device.index is None else self.device.index

    def data_ptr(self) -> int:
        geometry, block, offset = self.abstract_state
        return block.address + offset * geometry.dtype.itemsize if block.nbytes else 0

    def untyped_storage(self) -> Any:
        geometry, block, _ = self.abstract_state
        if block.storage is None:  # libraries tell aliases by the object, and refer to it weakly
            block.storage = AbstractStorage.of(block, geometry.device)
        return block.storage

    def tolist(self) -> Any:
        require_a_run()
        return super().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        require_a_run()
        return super().numpy(force=force)

    def is_shared(self) -> bool:
        return self.is_cuda

    def share_memory_(self) -> AbstractTensor:
        return self

    def shapespec_value_range(self) -> tuple[int, int] | None:
        """The least and greatest value, if both are known to occur."""
        with private.DisableTorchFunction():
            bounds = bounds_of(self)
        return bounds[:2] if bounds is not None and bounds.evidence == Evidence.PRESENT else None

    def __repr__(self, *, tensor_contents: object = None) -> str:  # type: ignore[override]
        geometry, block, _ = self.abstract_state
        where = "" if geometry.on_host else f", device='{geometry.device}'"
        with private.plain_torch():
            shown = repr(values_of(self))[:-1] if block.known else f"tensor(<{geometry}>"
        return f"{shown}{where})"

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        if not self.is_leaf:
            raise RuntimeError(
                "Only Tensors created explicitly by the user (graph leaves) "
                "support the deepcopy protocol at the moment"
            )
        twin = self.detach().clone()
        geometry = self.abstract_state[0]
        if not geometry.is_dense and not geometry.repeats_memory:  # torch copies the strides too
            twin = twin.new_empty_strided(geometry.shape, geometry.strides).copy_(twin)
        twin.requires_grad_(self.requires_grad)
        if isinstance(self, torch.nn.Parameter):
            block, original = state_of(twin)[1], self.abstract_state[1].node
            contents, twin = block.node, as_parameter(type(self), twin, self.requires_grad)
            if contents is not None and original is not None and block.is_weight:
                block.node, contents.is_weight, contents.is_set = contents, True, original.is_set
            current.run.trainables[id(twin)] = twin
        memo[id(self)] = twin
        extras = {name: value for name, value in vars(self).items() if name != "abstract_state"}
        vars(twin).update(copy.deepcopy(extras, memo))
        return twin

    def __reduce_ex__(self, protocol: object) -> Any:
        require_a_run()
        geometry, block, _ = self.abstract_state
        current.run.skipped_saves += 1
        if not thread.is_saving and isinstance(self, torch.nn.Parameter):
            current.run.session.assume("abstract weights were pickled, so the result holds none")
        with private.plain_torch():
            values = values_of(self).clone() if block.known else self.set_values()
        facts = geometry.shape, geometry.dtype, str(geometry.device), self.requires_grad
        saved = current.run.session.budget.position, block.address
        is_parameter = isinstance(self, torch.nn.Parameter)
        return AbstractTensor.rebuild, (*facts, is_parameter, values, saved)


class AbstractParameter(
    AbstractTensor,
    torch.nn.Parameter,
    metaclass=metaclass_for(torch.nn.Parameter),  # type: ignore[metaclass]
):
    def __new__(cls, data: Any = None, requires_grad: bool = True, **_: Any) -> Any:
        # Libraries copy a parameter with `type(p)(data, **vars(p))`.
        return torch.nn.Parameter(data, requires_grad)


class AbstractStorage(torch.UntypedStorage):
    """What `untyped_storage()` returns: enough to find tied weights, and to free and refill."""

    find_block: Callable[[], Any]  # weak while the block has tensors, or neither would be freed
    label: torch.device
    part: range | None  # the bytes of the block, if it is a slice

    @classmethod
    def of(cls, block: Block, label: torch.device, part: range | None = None) -> AbstractStorage:
        storage = cls(block.nbytes if part is None else len(part), device="meta")
        storage.find_block, storage.label, storage.part = weakref.ref(block), label, part
        return storage

    def keep(self, block: Block) -> None:
        self.find_block = lambda: block

    @property
    def block(self) -> Block:
        block: Block = self.find_block()
        return block

    def __getitem__(self, index: slice) -> AbstractStorage:
        part = (range(self.block.nbytes) if self.part is None else self.part)[index]
        if not isinstance(part, range) or part.step != 1:
            raise UnsupportedError("the bytes of an abstract tensor's storage can't be read")
        storage = AbstractStorage.of(self.block, self.label, part)
        storage.keep(self.block)
        return storage

    @property
    def start(self) -> int:
        return 0 if self.part is None else self.part.start

    @property
    def device(self) -> torch.device:  # type: ignore[override]
        return self.label

    def data_ptr(self) -> int:
        super().data_ptr()  # raises if a library forbade reads
        return self.block.address + self.start if self.block.nbytes else 0

    def nbytes(self) -> int:
        return self.block.nbytes if self.part is None else len(self.part)

    def size(self) -> int:
        return self.nbytes()

    def resize_(self, size: int) -> Any:
        self.block.forget()
        self.block.resize(size)
        return self

    def __eq__(self, other: object) -> bool:
        return isinstance(other, AbstractStorage) and other.block is self.block

    def __hash__(self) -> int:
        return self.block.address


def require_a_run() -> None:
    """Outside its run, work on an abstract tensor would give made-up numbers without a word."""
    if not current.run.active or not current.run.session.patches.apply_here():
        raise InconclusiveError(
            "this tensor is from a dry run and has no values; something, such as a cache or a "
            "global variable, has kept it. Make it again outside the dry run"
        )


def wrap(
    geometry: Layout, block: Block, offset: int = 0, cls: type[AbstractTensor] = AbstractTensor
) -> AbstractTensor:
    tensor: AbstractTensor = private.make_wrapper(
        cls, geometry.shape, geometry.strides, offset, None, geometry.dtype
    )
    tensor.abstract_state = geometry, block, offset
    return tensor


def view_of(source: torch.Tensor, geometry: Layout, block: Block, offset: int) -> AbstractTensor:
    """A view is an inference tensor exactly if its source is, whatever mode is on."""
    if _is_inference(source) is _in_inference_mode():
        return wrap(geometry, block, offset)
    with torch.inference_mode(source.is_inference()):
        return wrap(geometry, block, offset)


def unknown(geometry: Layout) -> AbstractTensor:
    return wrap(geometry, Block(geometry.nbytes, geometry.device))


def holding(values: torch.Tensor, device: torch.device) -> AbstractTensor:
    """An abstract tensor that takes over a real one's memory as its known values."""
    values = values.resolve_conj().resolve_neg()
    geometry, offset = layout_like(values, device), int(values.storage_offset())
    nbytes = geometry.nbytes + offset * geometry.dtype.itemsize
    return wrap(geometry, Block(nbytes, device, values.untyped_storage()), offset)


def as_parameter(cls: type, data: torch.Tensor, requires_grad: bool) -> AbstractTensor:
    """A parameter of class `cls` that shares an abstract tensor's block, or replaces real data."""
    with private.DisableTorchFunction():
        if isinstance(data, AbstractTensor):
            geometry, block, offset = data.abstract_state
        else:
            geometry, offset = layout_like(data, CPU), 0
            block = Block(geometry.nbytes, CPU)
            if is_integral(data.dtype) and is_known(data) and not data.is_meta:
                with private.plain_torch():
                    geometry, block, offset = holding(data.detach().clone(), CPU).abstract_state
        block.start = block.start or _start_of(data)
        current.run.session.events.emit(NewWeight(data, block))
        declare_weight(block, geometry.dtype)
        return wrap(geometry, block, offset, abstract_class(cls)).requires_grad_(requires_grad)  # type: ignore[return-value]


def _start_of(data: torch.Tensor) -> Source | None:
    """A positive vector or diagonal. Other matrices are mostly uninitialised at this point."""
    is_small = 0 < data.numel() <= _MAX_SCALES
    if not is_small or not data.is_floating_point() or data.is_meta or not is_known(data):
        return None
    is_matrix = sum(size > 1 for size in data.shape) > 1
    with private.plain_torch():
        values = values_of(data).float()
        scales = values.diagonal(0, -2, -1) if is_matrix else values
        fits = scales.min() > _LEAST_SCALE and values.count_nonzero() == scales.numel()
        return POSITIVE_WEIGHT._replace(is_diagonal=is_matrix) if fits else None


def declare_weight(block: Block, dtype: torch.dtype) -> None:
    block.assign_role("parameters")
    if not is_integral(dtype):
        block.forget()
        block.is_weight = True


@lru_cache(maxsize=64)
def abstract_class(cls: type) -> type[AbstractTensor]:
    """The abstract twin of `Tensor`, of `Parameter` or of a library's subclass."""
    if issubclass(cls, AbstractTensor):
        return cls
    plain = AbstractParameter if issubclass(cls, torch.nn.Parameter) else AbstractTensor
    if cls in (torch.Tensor, torch.nn.Parameter):
        return plain
    members = {"__module__": cls.__module__, "cls_to_become": plain}  # if it is lazy
    members |= {name: inspect.getattr_static(cls, name) for name in ("shape", "dtype", "dim")}
    twin: type[AbstractTensor] = metaclass_for(cls)(cls.__name__, (AbstractTensor, cls), members)
    return twin


def set_data(tensor: AbstractTensor, data: AbstractTensor) -> None:
    _C_DATA.__set__(tensor, data)
    block = data.abstract_state[1]
    block.start = block.start or tensor.abstract_state[1].start
    tensor.abstract_state = data.abstract_state


def state_of(tensor: torch.Tensor) -> State:
    """For a real tensor too. Like the helpers below, it expects torch functions to be off."""
    if isinstance(tensor, AbstractTensor):
        return tensor.abstract_state
    return layout_like(tensor, tensor.device), annotate(tensor), int(tensor.storage_offset())


def block_of(tensor: torch.Tensor) -> Block | None:
    return tensor.abstract_state[1] if isinstance(tensor, AbstractTensor) else annotation_of(tensor)


def ensure_block(tensor: torch.Tensor) -> Block:
    """Like `block_of`, but a real tensor that has none is given one."""
    return tensor.abstract_state[1] if isinstance(tensor, AbstractTensor) else annotate(tensor)


def is_plain(tensor: torch.Tensor) -> bool:
    """Whether it is neither ours nor another library's wrapper, such as DTensor."""
    is_tensor = type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
    return is_tensor and not private.is_transformed(tensor)


def is_dense(tensor: torch.Tensor) -> bool:
    if isinstance(tensor, AbstractTensor):
        return True
    return is_plain(tensor) and tensor.layout is torch.strided and not tensor.is_nested


def is_known(tensor: torch.Tensor) -> bool:
    if isinstance(tensor, AbstractTensor):
        return tensor.abstract_state[1].known
    if not is_plain(tensor):
        return all(map(is_known, private.inner_tensors(tensor)))
    block = annotation_of(tensor)
    return block is None or block.known


def device_of(tensor: torch.Tensor) -> torch.device:
    if not isinstance(tensor, AbstractTensor) and not is_plain(tensor):
        for inner in private.inner_tensors(tensor):
            return device_of(inner)
    return tensor.device


def values_of(tensor: torch.Tensor) -> torch.Tensor:
    """The real tensor behind a known one. Writing to it changes every view."""
    if not isinstance(tensor, AbstractTensor):
        return tensor
    geometry, block, offset = tensor.abstract_state
    assert block.values is not None
    with private.no_python_dispatch():
        real = factories.empty(0, dtype=geometry.dtype)
        return real.set_(block.values, offset, geometry.shape, geometry.strides)


def bounds_of(tensor: torch.Tensor) -> Bounds | None:
    """The range of an integer or bool tensor, as far as it is known."""
    if not is_integral(tensor.dtype) or not tensor.numel() or tensor.is_meta:
        return None
    block = block_of(tensor)
    if block is None or block.known:
        with private.no_python_dispatch():
            values = values_of(tensor)
            if values.dtype in (torch.uint16, torch.uint32, torch.uint64):  # no `aminmax` for them
                array = values.detach().numpy()
                return Bounds(int(array.min()), int(array.max()), Evidence.PRESENT)
            low, high = values.aminmax()
            return Bounds(int(low), int(high), Evidence.PRESENT)
    if block.bounds is None:
        return Bounds(0, 1) if tensor.dtype == torch.bool else None
    geometry = state_of(tensor)[0]
    distinct = layout_without_repeats(geometry).numel * geometry.dtype.itemsize
    if distinct < block.nbytes:
        evidence = min(block.bounds.evidence, Evidence.IN_SOURCE)
        return block.bounds._replace(evidence=evidence, witnesses=())
    return block.bounds


def layout_without_repeats(geometry: Layout) -> Layout:
    pairs = zip(geometry.shape, geometry.strides, strict=True)
    shape = tuple(size if stride else min(size, 1) for size, stride in pairs)
    return layout(shape, geometry.strides, geometry.dtype, geometry.device)


def tensors_in(value: Any) -> Iterator[torch.Tensor]:
    """The tensors in an argument, a list of arguments or a result."""
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, (list, tuple)):
        for item in value:
            if type(item) is AbstractTensor or type(item) is AbstractParameter:  # as most are
                yield item
            elif item is not None:
                yield from tensors_in(item)
    elif isinstance(value, dict):
        yield from tensors_in(list(value.values()))


def map_tensors(fn: Callable[[Any], Any], value: Any, cls: type = torch.Tensor) -> Any:
    if isinstance(value, cls):
        return fn(value)
    if type(value) in (list, tuple):
        return type(value)([map_tensors(fn, item, cls) for item in value])
    if type(value) is dict:
        return {name: map_tensors(fn, item, cls) for name, item in value.items()}
    return value
