"""Making weights abstract, and handing back those that existed before the run untouched."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.nn.parameter import is_lazy

from shapespec.run.kernel.patches import Patches
from shapespec.run.torch import private
from shapespec.run.torch.engine.blocks import annotate, may_be_known
from shapespec.run.torch.engine.layouts import CPU, layout_like
from shapespec.run.torch.engine.module_calls import ModuleCalls
from shapespec.run.torch.engine.runtime import current
from shapespec.run.torch.engine.tensor import (
    AbstractTensor,
    as_parameter,
    block_of,
    declare_weight,
    holding,
    is_known,
    is_plain,
    set_data,
    unknown,
    values_of,
    wrap,
)
from shapespec.run.torch.sparse.tensor import as_abstract, is_sparse
from shapespec.run.torch.values import recording
from shapespec.run.torch.values.records import copied_view

_Parameter = torch.nn.Parameter


def install_parameters(patches: Patches) -> None:
    seen: weakref.WeakValueDictionary[int, torch.nn.Module] = weakref.WeakValueDictionary()

    def construct(
        original: Callable[..., Any], module: torch.nn.Module, /, *args: object, **kwargs: object
    ) -> None:
        seen[id(module)] = module
        original(module, *args, **kwargs)

    def meet(module: torch.nn.Module) -> None:
        if id(module) not in seen:
            seen[id(module)] = module
            _borrow_module(module)
            if not current.run.reads_values:  # attention uses a child's meta weights, uncalled
                for child in module.children():
                    meet(child)

    patches.wrap(_Parameter, "__new__", _new_parameter)
    patches.wrap(torch.nn.Module, "__init__", construct)
    patches.replace(torch.utils, "swap_tensors", _swap_tensors)
    private.watch_module_moves(patches, meet)
    current.run.extension(ModuleCalls).before_each.append(meet)
    private.wrap_make_subclass(patches, _make_subclass)


def notice_trainable(tensor: torch.Tensor) -> None:
    """A real tensor that is trained keeps its values and its gradient; the run sees neither."""
    run = current.run
    if not run.active or not tensor.is_leaf or tensor.is_meta or tensor.is_nested:
        return
    if id(tensor) not in run.trainables:
        run.trainables[id(tensor)] = tensor
        run.late_patches.callback(_restore_gradient, weakref.ref(tensor), tensor.grad)
        if isinstance(tensor, _Parameter) and tensor.layout is torch.strided:
            declare_weight(annotate(tensor), tensor.dtype)


def assign_data(func: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """`tensor.data = value`, which `Module.to` uses so that tied weights stay tied."""
    tensor, value = args
    ours = isinstance(tensor, AbstractTensor), isinstance(value, AbstractTensor)
    if not any(ours) or not isinstance(value, torch.Tensor) or value.is_meta or tensor.is_meta:
        func(*args)
        return
    if (note_write := current.run.on_write) is not None:
        note_write(block_of(tensor))
    if not ours[0]:
        _swap_for_abstract(tensor)
    if not ours[1]:
        value = _abstract_copy(value)
    moved = value.abstract_state[1]
    if moved.node is not None and (copied := copied_view(moved.node)) is not None:
        old = tensor.abstract_state[1]
        moved.initial = old.initial if copied.node is old.node else None
    moved.written_by = moved.written_by or tensor.abstract_state[1].written_by
    set_data(tensor, value)
    if isinstance(tensor, _Parameter):
        with private.DisableTorchFunction():
            contents = recording.view_of_contents(value).node if moved.known else moved.node
        declare_weight(moved, value.dtype)
        if contents is not None:
            recording.attach_to_weight(moved, contents)


def set_requires_grad(
    func: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> object:
    result = func(*args, **kwargs)
    if isinstance(args[0], AbstractTensor) and not args[0].requires_grad:
        recording.keep_initial_values(args[0])
    return result


def _small_copy(data: torch.Tensor) -> torch.Tensor | None:
    with private.plain_torch():
        is_small = data.is_floating_point() and 0 < data.numel() <= recording.MAX_LOADED
        is_real = is_small and current.run.reads_values and is_known(data)
        return values_of(data).detach().clone() if is_real else None


def abstract_stand_in(value: torch.Tensor) -> Any:
    """A tensor that a run may write to in place of one that existed before it."""
    if not isinstance(value, torch.Tensor) or not _is_real(value):
        return value
    with private.plain_torch():
        if may_be_known(value.numel(), value.dtype) and is_known(value) and not value.is_meta:
            return value.detach().clone()
        return unknown(layout_like(value, CPU))


def _is_real(tensor: torch.Tensor) -> bool:
    with private.DisableTorchFunction():
        dense = tensor.layout is torch.strided and not tensor.is_quantized and not tensor.is_nested
        # `eval_shape` takes a model that was built on the meta device for one with weights.
        return is_plain(tensor) and dense and not (tensor.is_meta and current.run.reads_values)


def _new_parameter(
    original: Callable[..., Any], cls: type, data: Any = None, requires_grad: bool = True
) -> object:
    if isinstance(data, AbstractTensor) or (isinstance(data, torch.Tensor) and _is_real(data)):
        made = data.abstract_state[1].node if isinstance(data, AbstractTensor) else None
        initial = _small_copy(data)
        weight = as_parameter(cls, data, requires_grad)
        weight.abstract_state[1].initial = initial
        if not requires_grad:
            recording.keep_initial_values(weight)
        if made is not None and (made.call.views if made.call else not made.is_exact):
            recording.attach_to_weight(weight.abstract_state[1], made)  # from other unknown values
        return _tracked(weight)
    if isinstance(data, torch.Tensor) and is_sparse(data) and not data.is_meta:
        data = as_abstract(data)
    parameter = original(cls, data, requires_grad)
    for shard in private.inner_tensors(parameter):
        if isinstance(shard, AbstractTensor):
            declare_weight(shard.abstract_state[1], shard.dtype)
            current.run.trainables[id(parameter)] = parameter
    return parameter


def _make_subclass(
    original: Callable[..., Any], cls: type, data: torch.Tensor, *args: object, **kwargs: object
) -> object:
    if not isinstance(data, AbstractTensor):
        return original(cls, data, *args, **kwargs)
    requires_grad = bool(args[0] if args else kwargs.get("require_grad", False))
    if issubclass(cls, _Parameter):
        return _tracked(as_parameter(cls, data, requires_grad))
    return data.detach().requires_grad_(requires_grad)


def _swap_tensors(first: torch.Tensor, second: torch.Tensor) -> None:
    """torch's own refuses a tensor that has weak references, as we keep to every parameter."""
    private.swap_contents(first, second)
    first.__dict__, second.__dict__ = second.__dict__, first.__dict__
    for slot in getattr(type(first), "__slots__", ()):  # a DTensor keeps its shard in one
        values = getattr(second, slot), getattr(first, slot)
        for tensor, value in zip((first, second), values, strict=True):
            setattr(tensor, slot, value)


def _tracked(parameter: AbstractTensor) -> AbstractTensor:
    current.run.trainables[id(parameter)] = parameter
    return parameter


def _abstract_copy(value: torch.Tensor) -> AbstractTensor:
    with private.plain_torch():
        return holding(value.detach(), CPU) if is_known(value) else unknown(layout_like(value, CPU))


def _borrow_module(module: torch.nn.Module) -> None:
    parameters, buffers = private.own_tensors(module)
    if any(map(is_lazy, (*parameters.values(), *buffers.values()))):
        _borrow_lazy_module(module)
    for parameter in parameters.values():
        if parameter is not None and _is_real(parameter) and not is_lazy(parameter):
            _swap_for_abstract(parameter)
        elif type(parameter) is _Parameter and is_sparse(parameter):
            _swap_tensors(parameter, twin := _Parameter(parameter, parameter.requires_grad))
            current.run.late_patches.callback(_swap_tensors, parameter, twin)
    if buffers:
        current.run.late_patches.callback(_restore_buffers, weakref.ref(module), dict(buffers))
        buffers.update(
            {name: abstract_stand_in(b) for name, b in buffers.items() if not is_lazy(b)}
        )


def _borrow_lazy_module(module: torch.nn.Module) -> None:
    """Its first call changes its class, hooks and sizes, and fills tensors that we replace."""
    cls, attributes = type(module), dict(vars(module))
    tables = [(table, table.copy()) for table in attributes.values() if isinstance(table, dict)]

    @current.run.late_patches.callback
    def restore() -> None:
        module.__class__ = cls
        vars(module).clear()
        vars(module).update(attributes)
        for table, before in tables:
            table.clear()
            table.update(before)

    for table in private.own_tensors(module):
        for name, lazy in table.items():
            if is_lazy(lazy):
                kind: type = type(lazy)
                table[name] = kind(lazy.requires_grad, dtype=lazy.dtype)


def _swap_for_abstract(tensor: torch.Tensor) -> None:
    """Turn this very object abstract, so that optimizers and tied modules follow."""
    with private.DisableTorchFunction():
        if isinstance(tensor, _Parameter):
            twin = as_parameter(type(tensor), tensor, tensor.requires_grad)
        else:
            twin = wrap(*_abstract_copy(tensor).abstract_state)
            twin.requires_grad_(tensor.requires_grad)
        torch.clear_autocast_cache()
        private.swap_contents(tensor, twin)
    vars(tensor)["abstract_state"] = vars(twin).pop("abstract_state")
    current.run.trainables[id(tensor)] = tensor
    current.run.late_patches.callback(_swap_back, weakref.ref(tensor), twin)


def _swap_back(reference: weakref.ref[torch.Tensor], real: torch.Tensor) -> None:
    if (tensor := reference()) is not None and "abstract_state" in vars(tensor):
        vars(real)["abstract_state"] = vars(tensor).pop("abstract_state")
        torch.clear_autocast_cache()  # an autocast around the run still refers to the weight
        private.swap_contents(tensor, real)


def _restore_gradient(reference: weakref.ref[torch.Tensor], gradient: torch.Tensor | None) -> None:
    if (tensor := reference()) is not None and tensor.is_leaf:
        tensor.grad = gradient


def _restore_buffers(reference: weakref.ref[torch.nn.Module], buffers: dict[str, Any]) -> None:
    if (module := reference()) is not None:
        private.own_tensors(module)[1].update(buffers)
