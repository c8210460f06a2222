"""Abstract storage: what is known about the memory behind a tensor and all its views."""

from __future__ import annotations

import copy
import itertools
import weakref
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from shapespec.run.kernel.checkpoints import Stamp
from shapespec.run.kernel.events import Allocation, BatchOrigin, Bounds, Pending, Role, Site
from shapespec.run.torch import private
from shapespec.run.torch.engine.runtime import current

if TYPE_CHECKING:
    from shapespec.run.torch.engine.layouts import Layout
    from shapespec.run.torch.engine.tensor import AbstractStorage
    from shapespec.run.torch.values.records import TensorNode
    from shapespec.run.values.graph import Source

# Up to these counts of elements, a tensor computed from real data keeps its values.
MAX_KNOWN_INTEGERS = 1 << 23
MAX_KNOWN_FLOATS = 1 << 20
# From these counts on, even a tensor made on the host is abstract.
LARGE_HOST_FLOATS = 1 << 24
LARGE_HOST_INTEGERS = 1 << 28

_ANNOTATION = "_shapespec_block"
_addresses = itertools.count(1 << 56, 1 << 40)  # far from any address that is really mapped


class Origin(NamedTuple):
    field: str
    batch: BatchOrigin
    shape: tuple[int, ...]


class Block:
    """A real tensor's storage gets one too, once there is something to say about it."""

    __slots__ = (
        "__weakref__",
        "_address",
        "allocation",
        "bounds",
        "geometry",
        "initial",
        "is_weight",
        "known",
        "memory",
        "nbytes",
        "node",
        "origin",
        "pending",
        "stamp",
        "start",
        "storage",
        "values",
        "writes",
        "written_by",
    )

    def __init__(
        self,
        nbytes: int,
        device: torch.device | None,
        values: torch.UntypedStorage | None = None,
        site: Site | None = None,
    ) -> None:
        self.nbytes = nbytes
        self.values = values
        self.known = values is not None
        self.is_weight = False
        self.start: Source | None = None  # of a weight that is drawn as it starts, such as a scale
        self.initial: torch.Tensor | None = None  # the values that a small weight was made of
        self.stamp: Stamp | None = None  # of loaded contents
        self.writes = 0
        self.written_by: object = None  # the operator that last wrote to it
        self.bounds: Bounds | None = None
        self.geometry: Layout | None = None  # of the result that it was made for
        self.node: TensorNode | None = None  # its contents, for `records`
        self.origin: Origin | None = None
        self.pending: Pending | None = None
        self.allocation: Allocation | None = None
        self.storage: AbstractStorage | None = None  # once the job has asked for it
        if device is not None:
            self.memory = current.run.memories[device]
            is_fused = current.run.is_fused is not None and current.run.is_fused(self)
            self.allocation = self.memory.allocate(0 if is_fused else nbytes, site)

    def count_in_full(self) -> None:
        """For a block that was made in a compiled graph, and has outlived it."""
        if (old := self.allocation) is not None:
            self.memory.free(old)
            self.allocation = self.memory.allocate(self.nbytes, old.site)
            self.allocation.role = old.role

    def count_on(self, device: torch.device) -> None:
        self.memory = current.run.memories[device]
        self.allocation = self.memory.allocate(self.nbytes)

    def __del__(self) -> None:
        if self.storage is not None:
            storage, self.storage = weakref.ref(self.storage), None
            if (held := storage()) is not None:  # by the job, which keeps the memory that way
                held.keep(copy.copy(self))
                return
        if self.allocation is not None:
            self.memory.free(self.allocation)

    @property
    def address(self) -> int:
        if not hasattr(self, "_address"):
            self._address: int = next(_addresses)
        return self._address

    def forget(self) -> None:
        self.known, self.values, self.bounds, self.node = False, None, None, None

    def write_unknown(self, operator: object) -> None:
        self.forget()
        self.writes, self.written_by = self.writes + 1, operator

    def resize(self, nbytes: int) -> None:
        self.nbytes, self.geometry, self.node = nbytes, None, None
        if (old := self.allocation) is not None:
            self.memory.free(old)
            self.allocation = self.memory.allocate(nbytes)
            self.allocation.role = old.role
            if old.role != "activations":
                self.allocation.site = old.site

    def assign_role(self, role: Role) -> None:
        if self.allocation is not None:
            self.allocation.role = role


class _RealBlock(Block):
    """It holds an exact node weakly, or the cycle through the storage would never be collected."""

    __slots__ = ("_node",)

    @property
    def node(self) -> TensorNode | None:
        return self._node() if isinstance(self._node, weakref.ref) else self._node

    @node.setter
    def node(self, node: TensorNode | None) -> None:
        self._node = weakref.ref(node) if node is not None and node.is_exact else node


def annotation_of(tensor: torch.Tensor) -> Block | None:
    """The block of a real tensor, if it has one."""
    if tensor.layout is not torch.strided or private.is_transformed(tensor):
        return None
    found: Block | None = getattr(tensor.untyped_storage(), _ANNOTATION, None)
    return found


def annotate(tensor: torch.Tensor) -> Block:
    """The block of a real tensor. Forgetting its values hides the real ones and leaves them be."""
    storage = tensor.untyped_storage()
    block: Block | None = getattr(storage, _ANNOTATION, None)
    if block is None:
        block = _RealBlock(storage.nbytes(), None)
        block.known = True
        if current.run.active:
            setattr(storage, _ANNOTATION, block)
            current.run.annotated_storages.add(storage)
    return block


def drop_annotations(storages: Any) -> None:
    for storage in list(storages):
        vars(storage).pop(_ANNOTATION, None)


def may_be_known(numel: int, dtype: torch.dtype) -> bool:
    inexact = dtype.is_floating_point or dtype.is_complex
    return numel <= (MAX_KNOWN_FLOATS if inexact else MAX_KNOWN_INTEGERS)


def is_large_on_host(numel: int, dtype: torch.dtype) -> bool:
    inexact = dtype.is_floating_point or dtype.is_complex
    return numel >= (LARGE_HOST_FLOATS if inexact else LARGE_HOST_INTEGERS)
