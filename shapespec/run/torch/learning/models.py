"""The modules that a job calls itself, and the place of each weight in them."""

from __future__ import annotations

import dis
import sys
import weakref
from collections.abc import Callable
from functools import partial
from itertools import islice
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import nn

from shapespec.report.locations import is_user_file
from shapespec.run.kernel.events import Operand
from shapespec.run.kernel.learning import Layers, Model, ModelCall
from shapespec.run.kernel.session import Session
from shapespec.run.torch import private
from shapespec.run.torch.engine.emitting import TensorOperand
from shapespec.run.torch.engine.module_calls import ModuleCalls
from shapespec.run.torch.engine.runtime import current, thread
from shapespec.run.torch.engine.tensor import block_of, is_dense, tensors_in

_MAX_MODELS = 64


class WeightPath(NamedTuple):
    name: str
    owner: weakref.ref[nn.Module]
    model: Model | None


class Models:
    def __init__(self, session: Session) -> None:
        self._events = session.events
        self._called: dict[int, tuple[weakref.ref[nn.Module], Model]] = {}
        self._built: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()
        self._places: dict[int, WeightPath] | None = None
        current.run.extension(ModuleCalls).before_outermost.append(self._tell)
        session.patches.wrap(nn.Module, "__init__", self._construct)

    def place_of(self, weight: torch.Tensor) -> WeightPath | None:
        if self._places is None:
            self._places = self._find_places()
        return self._places.get(id(weight))

    def forget_places(self) -> None:
        self._places = None

    def ignored_by_ddp(self) -> set[int]:
        """The ids of the weights that DDP was told to leave alone."""
        return {
            id(weight)
            for module in list(self._built.values())
            if (names := vars(module).get("parameters_to_ignore")) and hasattr(module, "module")
            for name, weight in module.get_submodule("module").named_parameters()
            if name in names
        }

    def _construct(
        self, original: Callable[..., None], module: nn.Module, /, *a: Any, **k: Any
    ) -> None:
        self._built[id(module)] = module
        original(module, *a, **k)

    def _tell(self, module: nn.Module, arguments: object) -> None:
        if thread.backward_device is not None:
            return
        known = self._called.get(id(module))
        if known is None or known[0]() is not module:
            if has_weights := next(module.parameters(), None) is not None:
                self._places = None
            if len(self._called) >= _MAX_MODELS:
                self._called = {
                    key: pair for key, pair in self._called.items() if pair[0]() is not None
                }
            model = Model(type(module).__name__, has_weights)
            known = self._called[id(module)] = weakref.ref(module), model
        facts = module.training, torch.is_grad_enabled(), partial(_layers, module), _is_result_used
        given = partial(_first_input, arguments), partial(_reads_batch, arguments)
        with private.plain_torch():
            self._events.emit(ModelCall(known[1], *facts, *given))

    def _find_places(self) -> dict[int, WeightPath]:
        """A weight is named from the largest module that has it, and is of the largest model."""
        models = {key: model for key, (held, model) in self._called.items() if held() is not None}
        modules = [*self._built.values(), *(held() for held, _ in self._called.values())]
        whole = [
            module for module in modules if module is not None and private.is_initialised(module)
        ]
        inner = {id(child) for module in whole for child in module.children()}
        places: dict[int, WeightPath] = {}
        seen: set[int] = set()
        roots = sorted(whole, key=lambda module: id(module) in models)
        pending: list[tuple[str, nn.Module, Model | None]]
        pending = [("", module, None) for module in roots if id(module) not in inner]
        while pending:
            prefix, module, model = pending.pop()
            model = model or models.get(id(module))
            if (key := hash((id(module), model))) in seen:
                continue
            seen.add(key)
            for name, weight in private.own_tensors(module)[0].items():
                if id(weight) not in places or places[id(weight)].model is None:
                    places[id(weight)] = WeightPath(prefix + name, weakref.ref(module), model)
            pending += [(f"{prefix}{name}.", m, model) for name, m in module.named_children()]
        return places


def _first_input(arguments: object) -> Operand | None:
    return next(map(TensorOperand, filter(is_dense, tensors_in(arguments))), None)


def _reads_batch(arguments: object) -> bool:
    blocks = map(block_of, filter(is_dense, tensors_in(arguments)))
    return any(block is not None and block.origin is not None for block in blocks)


def _layers(model: nn.Module) -> Layers:
    training: list[str] = []
    evaluating: list[str] = []
    updating: list[str] = []
    for name, layer in model.named_modules():
        keeps_statistics = isinstance(
            private.own_tensors(layer)[1].get("running_mean"), torch.Tensor
        )
        if keeps_statistics or _drops(layer):
            label = f"{name or 'the model'} ({type(layer).__name__})"
            (training if layer.training else evaluating).append(label)
            if keeps_statistics and layer.training and getattr(layer, "momentum", 0) != 0:
                updating.append(label)
    return Layers(training, evaluating, updating)


def _drops(layer: nn.Module) -> bool:
    is_dropout = any(cls.__module__ == nn.Dropout.__module__ for cls in type(layer).__mro__)
    rate = vars(layer).get("p" if is_dropout else "dropout")
    takes_rate = is_dropout or isinstance(layer, (nn.MultiheadAttention, nn.RNNBase))
    return takes_rate and isinstance(rate, float) and rate > 0


def _is_result_used() -> bool:
    """A bare `model(x)` is there for its effect on the statistics."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and not _is_caller(frame):
        frame = frame.f_back
    if frame is None:
        return True
    later = (step for step in dis.get_instructions(frame.f_code) if step.offset > frame.f_lasti)
    return [step.opname for step in islice(later, 1)] != ["POP_TOP"]


def _is_caller(frame: FrameType) -> bool:
    module = frame.f_globals.get("__name__", "")
    passes_on = module.startswith("shapespec.") or module == nn.Module.__module__
    return not passes_on or is_user_file(frame.f_code.co_filename)
