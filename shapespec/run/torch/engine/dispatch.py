"""Running one operator: for real on host data, from a cached plan on anything else."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from shapespec.run.kernel.events import Kind
from shapespec.run.torch import private
from shapespec.run.torch.engine import emitting, results
from shapespec.run.torch.engine.blocks import Block, annotate, annotation_of, is_large_on_host
from shapespec.run.torch.engine.layouts import CPU, layout_like
from shapespec.run.torch.engine.mixing import Mixes
from shapespec.run.torch.engine.narrowing import NARROWING, emit_narrowing
from shapespec.run.torch.engine.operators import Operator, declare, describe
from shapespec.run.torch.engine.parameters import notice_trainable
from shapespec.run.torch.engine.planning import Plan, ViewPlan, make_plan, unsupported
from shapespec.run.torch.engine.runtime import current, thread
from shapespec.run.torch.engine.tensor import (
    AbstractParameter,
    AbstractTensor,
    device_of,
    is_known,
    state_of,
    tensors_in,
    view_of,
)
from shapespec.run.torch.private import Overload, aten
from shapespec.run.torch.rules.value_dependent import run_custom, run_dynamic
from shapespec.run.torch.sparse.dispatch import meets_sparse, run_sparse
from shapespec.run.torch.sparse.tensor import SparseTensor, is_sparse
from shapespec.run.torch.values import recording

_PLAN_LIMIT = 20_000
_Tensor, _is_grad_enabled = torch.Tensor, torch.is_grad_enabled
_OPAQUE = torch.Generator, torch.ScriptObject

# For operators that are not aten's, such as "c10d": `handler(operator, args, kwargs)` runs a call.
NAMESPACE_HANDLERS: dict[str, Callable[..., Any]] = {}
_plans: dict[tuple[Any, ...], Plan] = {}

declare(aten.mm, aten.bmm, aten.addmm, aten.baddbmm, aten.convolution, aten.repeat, may_grow=True)


class AbstractDispatch(private.DispatchMode):
    def __torch_dispatch__(
        self, op: Overload, types: Sequence[type[torch.Tensor]], args: Any = (), kwargs: Any = None
    ) -> Any:
        if thread.watcher is not None:
            return thread.watcher(op, args, kwargs or {}, partial(run_op, op, types, args, kwargs))
        if (tape := current.run.tape) is not None and tape.is_on and not thread.is_unrecorded:
            run = partial(run_op, op, types, args, kwargs)
            return tape.run_operator(op, args, kwargs or {}, run)
        return run_op(op, types, args, kwargs)


def run_op(
    op: Overload,
    types: Sequence[type[torch.Tensor]],
    args: tuple[Any, ...],
    kwargs: dict[str, Any] | None,
) -> Any:
    has_abstract = has_foreign = has_sparse = False
    for cls in types:
        if cls is AbstractTensor or cls is AbstractParameter or issubclass(cls, AbstractTensor):
            has_abstract = True
        elif cls is SparseTensor:
            has_abstract = has_sparse = True
        elif cls.__torch_dispatch__ is not _Tensor.__torch_dispatch__:
            has_foreign = True
    kwargs, operator = kwargs or {}, describe(op)
    if has_abstract and operator.is_ordinary and not (has_foreign or has_sparse):
        with private.DisableTorchFunction():
            if special := operator.rules.run:
                return special(run_planned, operator, args, kwargs)
            return run_planned(operator, args, kwargs)
    if not has_abstract and not current.run.active:  # in a thread that has outlived its run
        return op(*args, **kwargs)
    if not has_abstract and private.in_fake_mode():  # DTensor works out its shapes in one
        on_gpu = getattr(kwargs.get("device"), "type", None) == "cuda"
        return op(*args, **kwargs | {"device": CPU} if on_gpu else kwargs)
    if has_foreign:
        return NotImplemented  # such as DTensor, which will call back with what it holds
    if operator.is_composite:  # in inference mode, autograd is not there to take it apart
        with private.dispatch_mode_entered(AbstractDispatch()):
            return private.decompose(op, args, kwargs)
    with private.DisableTorchFunction():
        if not operator.is_aten and (handler := NAMESPACE_HANDLERS.get(operator.namespace)):
            return handler(operator, args, kwargs)
        if has_sparse:
            return run_sparse(run_planned, operator, args, kwargs)
        target = thread.target if operator.takes_device else None
        if operator.takes_device and kwargs.get("pin_memory"):  # from a hook that C++ called
            kwargs = {**kwargs, "pin_memory": False}
        if not has_abstract:
            tensors = list(tensors_in([args, kwargs] if kwargs else args))
            if meets_sparse(tensors, kwargs):
                return run_sparse(run_planned, operator, args, kwargs)
            if not tensors and operator.takes_device and target is None:
                target = _device_of_internal_tensor(kwargs.get("device"))
            if _stays_on_host(operator, tensors, args, kwargs, target):
                return _run_on_host(operator, tensors, args, kwargs)
        if special := operator.rules.run:
            return special(run_planned, operator, args, kwargs)
        if operator.shape_needs_values:
            return run_dynamic(run_planned, operator, args, kwargs)
        if not operator.is_aten:
            return run_custom(run_planned, operator, args, kwargs, target)
        return run_planned(operator, args, kwargs, target)


AbstractTensor.run_op = staticmethod(run_op)


def run_planned(
    operator: Operator,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    target: torch.device | None = None,
) -> Any:
    run = current.run
    run.session.budget.count_ops()
    in_autograd = thread.backward_device is not None and thread.call is None
    tensors: list[torch.Tensor] = []
    key: list[Any] = [operator, target, in_autograd]
    _add_to_key(args, key, tensors, operator.any_float)
    if kwargs:
        key += kwargs
        _add_to_key(kwargs.values(), key, tensors, operator.any_float)
    if operator.offset_matters:
        _, block, offset = state_of(tensors[0])
        key += offset, block.nbytes
    plan = _plans.get(frozen := tuple(key))
    if plan is None and thread.compiled_calls:  # the compiler has kernels that eager mode lacks
        plan = _plans.get(frozen := (*frozen, "compiled"))
    if plan is None:
        if meets_sparse(tensors, kwargs):
            return run_sparse(run_planned, operator, args, kwargs)
        given = {**dict(zip(operator.arguments, args, strict=False)), **kwargs}
        plan = make_plan(operator, given, target, strict=not in_autograd)
        if len(_plans) >= _PLAN_LIMIT:
            forget_plans()
        if operator.is_aten:  # a rule may be replaced, and a group's name reused
            _plans[frozen] = plan
    if in_autograd:
        thread.backward_device = plan.device
    elif _is_grad_enabled():
        run.trace = hash((run.trace, plan.serial))
    recipe = plan.results
    waiting = (
        [f(operator, plan, tensors, args, kwargs) for f in run.followers] if run.followers else ()
    )
    if type(recipe) is ViewPlan and isinstance(source := tensors[0], AbstractTensor):
        _, block, offset = source.abstract_state
        start = 0 if operator.offset_matters else offset
        return view_of(source, recipe.layout, block, start + recipe.offset)
    run.traced += 1
    run.is_cheap = operator.rules.work is None
    if run.meter is not None:
        run.meter(operator, plan, tensors, args, kwargs)
    if not in_autograd and (emit_lookups := operator.rules.lookups):
        emit_lookups(operator.bind(args, kwargs))
    if operator.is_random and run.around_draw is not None:
        produce = partial(results.produce, operator, plan, tensors, args, kwargs, in_autograd)
        result = run.around_draw(operator, plan.device, operator.bind(args, kwargs), produce)
    else:
        result = results.produce(operator, plan, tensors, args, kwargs, in_autograd)
    if operator.rules.is_linear and not (in_autograd or run.is_stepping or _trains(tensors)):
        run.extension(Mixes).follow(operator, args, kwargs, result)
    if waiting:
        for note in filter(None, waiting):
            note(result)
    return result


def _trains(tensors: list[torch.Tensor]) -> bool:
    return not tensors or (_is_grad_enabled() and any(x.requires_grad for x in tensors))


def forget_plans() -> None:
    """They were checked for another card, or outside deterministic mode."""
    _plans.clear()
    current.run.listeners.clear()


def _add_to_key(values: Any, key: list[Any], tensors: list[torch.Tensor], any_float: bool) -> None:
    for value in values:
        cls = type(value)
        if cls is int or value is None:
            key.append(value)
        elif cls is AbstractTensor or cls is AbstractParameter:
            tensors.append(value)
            key.append(value.abstract_state[0])
        elif cls is list or cls is tuple:
            key.append(list)
            _add_to_key(value, key, tensors, any_float)
            key.append(tuple)
        elif isinstance(value, _Tensor):
            tensors.append(value)
            key.append(_layout_of_other(value))
        elif (cls is float and any_float) or isinstance(value, _OPAQUE):
            key.append(cls)
        else:
            key += cls, value  # 1, 1.0 and True are equal, and promote differently


def _layout_of_other(tensor: torch.Tensor) -> object:
    if isinstance(tensor, AbstractTensor):
        return tensor.abstract_state[0]
    if is_sparse(tensor):
        return SparseTensor  # no plan is ever kept for such a call
    if tensor.layout is not torch.strided or tensor.is_nested or tensor.is_quantized:
        unsupported("quantized, MKL-DNN and strided nested tensors have no abstract form")
    if tensor.requires_grad:
        notice_trainable(tensor)
    return layout_like(tensor, tensor.device)


def _device_of_internal_tensor(requested: torch.device | None) -> torch.device | None:
    """C++ makes helper tensors "on the input's device", which it takes for the CPU."""
    if requested is not None and requested.type == "meta":
        return None
    if thread.call is None:
        return thread.backward_device
    devices = map(device_of, tensors_in(thread.call[1:]))
    return next((device for device in devices if device.type not in ("cpu", "meta")), None)


def _stays_on_host(
    operator: Operator,
    tensors: list[torch.Tensor],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    target: torch.device | None,
) -> bool:
    if target is not None and target.type != "meta":
        if target.type != "cpu" or thread.in_autograd:
            return False
    elif any(tensor.is_meta for tensor in tensors):
        return True
    for tensor in tensors:
        if tensor.requires_grad or isinstance(tensor, torch.nn.Parameter):
            notice_trainable(tensor)
            if not operator.is_view:
                return False
    if operator.is_view or operator.reshapes_in_place or operator.base is aten.set:
        return True
    if not all(map(is_known, tensors)):
        return False
    return not _is_large(operator, tensors, args, kwargs)


def _is_large(
    operator: Operator, tensors: list[torch.Tensor], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> bool:
    if operator.rules.may_grow:
        small = (
            math.prod(tensor.numel() for tensor in tensors) < 1 << 24
            and operator.base is not aten.repeat
        )
        if small or kwargs.get("out") is not None:
            return False
        meta = [x.to("meta") if isinstance(x, _Tensor) else x for x in args]
        try:
            result = operator.op(*meta, **kwargs)
        except Exception:  # the real kernel will say what is wrong
            return False
        return is_large_on_host(result.numel(), result.dtype)
    if not operator.takes_device or operator.base is aten._to_copy:
        return False
    arguments = operator.bind(args, kwargs)
    if (arguments.get("device") or CPU).type == "meta":
        return False
    size = arguments.get("size", tensors[0].shape if tensors else ())
    if not isinstance(size, Sequence):  # `from_file` has one number, and reads real data
        return False
    integral = operator.base is aten.randint or isinstance(arguments.get("fill_value"), int)
    default = tensors[0].dtype if tensors else torch.int64 if integral else torch.float32
    return is_large_on_host(math.prod(size), arguments.get("dtype") or default)


def _run_on_host(
    operator: Operator, tensors: list[torch.Tensor], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    if operator.written:
        arguments = operator.bind(args, kwargs)
        for tensor in tensors_in([arguments.get(name) for name in operator.written]):
            if (block := annotation_of(tensor)) is not None:
                recording.before_real_write(block)
    if operator.is_random and (around_draw := current.run.around_draw) is not None:
        draw = partial(operator.op, *args, **kwargs)
        result = around_draw(operator, CPU, operator.bind(args, kwargs), draw)
    else:
        result = operator.op(*args, **kwargs)
    if operator.rules.kind is Kind.TRIANGLE:  # masks are often built on the host
        emitting.emit_call(Kind.TRIANGLE, tensors)
    if operator.is_view:
        return result
    if operator.base in NARROWING:
        emit_narrowing(operator, tensors, args, result)
    sources: list[Block] = [block for x in tensors if (block := annotation_of(x)) is not None]
    origin = next((block.origin for block in sources if block.origin is not None), None)
    if origin is not None and isinstance(result, _Tensor) and result.layout is torch.strided:
        annotate(result).origin = origin
    for block in sources:
        if block.pending is not None and block.pending.confirmed_by is Kind.TRAINING:
            emitting.follow(block.pending, operator, tensors, result)
    return result
