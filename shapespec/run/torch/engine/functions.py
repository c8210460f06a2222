"""The function mode: it sees each torch call as Python wrote it, before C++ does."""

from __future__ import annotations

from functools import partial
from types import FunctionType, MethodWrapperType
from typing import Any

import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode

from shapespec.run.kernel.events import Kind
from shapespec.run.torch import private
from shapespec.run.torch.cuda.attention import attention
from shapespec.run.torch.engine.calls import call, note_operands
from shapespec.run.torch.engine.emitting import emit_call
from shapespec.run.torch.engine.moves import MOVES, call_placed
from shapespec.run.torch.engine.parameters import assign_data, set_requires_grad
from shapespec.run.torch.engine.runtime import current, thread
from shapespec.run.torch.learning.losses import LOSSES, NORMALISING, emit_loss
from shapespec.run.torch.replay.backward import Passes
from shapespec.run.torch.rules.composites import COMPOSITES
from shapespec.run.torch.rules.long_lists import FOREACH
from shapespec.run.torch.rules.recurrent import RECURRENT
from shapespec.run.torch.sparse.functions import SPARSE_FUNCTIONS
from shapespec.run.torch.values.reads import READS, Handler

_PLACEMENT_KEYWORDS = frozenset({"device", "generator", "pin_memory"})
_BROADCASTING_LOSSES = (F.mse_loss, F.l1_loss, F.smooth_l1_loss, F.huber_loss)


class AbstractFunctions(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not current.run.active:  # in a thread that has outlived its run
            return func(*args, **kwargs)
        handler = _HANDLERS.get(func)
        if handler is not None:
            try:
                if (tape := current.run.tape) and tape.is_on and not thread.is_unrecorded:
                    run = partial(handler, func, args, kwargs)
                    return tape.run_function(func, args, kwargs, run)
                return handler(func, args, kwargs)
            except Exception as error:
                note_operands(error, args, kwargs)
                raise
        kind = type(func)
        if kind is MethodWrapperType:  # an attribute such as `.shape`
            return func(*args, **kwargs)
        if kind is FunctionType and thread.entered is not func and _all_plain(types):
            return self._enter(func, types, args, kwargs)
        places = kwargs and kind is not FunctionType and not _PLACEMENT_KEYWORDS.isdisjoint(kwargs)
        if thread.in_autograd and private.is_overload(func):  # handed on by the user's own mode
            return func(*args, **kwargs)
        if places and thread.in_autograd and private.relays_cpp_device(func, kwargs):
            return call(func, args, kwargs)
        if places or func in private.FACTORIES:
            return call_placed(func, args, kwargs)
        return call(func, args, kwargs)

    def _enter(self, func: Any, types: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Run a function that torch wrote in Python with the mode still on, to see its calls."""
        if func is F.multi_head_attention_forward:
            masks = kwargs.get("key_padding_mask"), kwargs.get("attn_mask")
            emit_call(Kind.ATTENTION, masks, causal=kwargs.get("is_causal"))
        elif func in _BROADCASTING_LOSSES and kwargs.get("reduction") != "none":
            emit_call(Kind.ELEMENTWISE_LOSS, args[:2], reduces=True)
        elif func in LOSSES:
            emit_loss(func, args, kwargs)
        # A method that calls its C++ namesake comes back here under the same name.
        outer, thread.entered = thread.entered, func
        private.push_function_mode(self)
        try:
            result = private.redispatch(func, types, args, kwargs)
        except Exception as error:
            note_operands(error, args, kwargs)
            raise
        finally:
            private.pop_function_mode()
            thread.entered = outer
        if func in _BROADCASTING_LOSSES and kwargs.get("reduction") == "none":
            emit_call(Kind.ELEMENTWISE_LOSS, args[:2], result, reduces=False)
        return result


def _retain_grad(func: Any, args: Any, kwargs: dict[str, Any]) -> object:
    current.run.extension(Passes).has_hooks = True
    return call(func, args, kwargs)


def _all_plain(types: Any) -> bool:
    """Whether no subclass has a `__torch_function__` of its own, which redispatching would skip."""
    return all(cls is torch.Tensor for cls in types)


_HANDLERS: dict[Any, Handler] = {
    **READS,
    **MOVES,
    **RECURRENT,
    **COMPOSITES,
    **NORMALISING,
    **SPARSE_FUNCTIONS,
    **FOREACH,
    torch.Tensor.retain_grad: _retain_grad,
    F.scaled_dot_product_attention: attention,
    torch.Tensor.requires_grad_: set_requires_grad,
    torch.Tensor.requires_grad.__set__: set_requires_grad,  # type: ignore[attr-defined]
    torch.Tensor.data.__set__: assign_data,  # type: ignore[attr-defined]
}
