"""One call of a target on abstract arguments."""

from __future__ import annotations

import asyncio
import contextlib
import inspect
import itertools
import re
import sys
import warnings
from collections.abc import AsyncIterable, Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from shapespec import integrations
from shapespec.contracts.arrays import framework_of, is_spec
from shapespec.contracts.building import Builder, CannotBuildError, MakeArray
from shapespec.contracts.containers import Fields
from shapespec.contracts.dtype_sets import integer_limits
from shapespec.contracts.examples import fitting_dtype, real_array
from shapespec.contracts.nodes import ArrayNode, Instance, array_nodes
from shapespec.contracts.scopes import Scope
from shapespec.contracts.signature import Contract
from shapespec.contracts.streams import Watch, stream_in
from shapespec.core.dims.expressions import Sizes
from shapespec.core.struct import ShapeDtypeStruct
from shapespec.shapes.eval_shape import evaluate
from shapespec.shapes.evaluation import Evaluation
from shapespec.static.given import Entry, is_factory
from shapespec.static.subjects import (
    NOTHING,
    MissingError,
    Subjects,
    Supplies,
    is_torch_module,
    resolved,
)
from shapespec.static.switches import Switch, named_in, switches_in
from shapespec.static.targets import Target
from shapespec.static.watching import Watcher

_Parameter = inspect.Parameter
_ITEMS_READ = 3
_PREFERENCE = ("torch", "jax", "numpy")
_NUMBERS = (bool, int, float, complex)
# These decorators change how the body runs; others, such as `jit` or `vmap`, change the arguments.
# Newer releases of torch name a wrapper after its context.
_KEPT_WRAPPERS = (
    *("decorate_context", "decorate_autocast"),
    *("no_grad", "enable_grad", "set_grad_enabled", "inference_mode", "autocast"),
)


@dataclass(frozen=True)
class Case:
    """Sizes, and a pick among the alternatives of each union. `label` says what is special."""

    sizes: Sizes
    picks: Mapping[str, int] = field(default_factory=dict)
    label: str = ""
    end: str | None = None  # integer arrays hold the "low" or "high" end of their range
    switch: Switch | None = None

    def fill(self, node: ArrayNode, dtype: str) -> int | None:
        end = getattr(node.pattern, self.end) if self.end and integer_limits(dtype) else None
        return None if end is None else int(end.evaluate(self.sizes))


class Caller:
    def __init__(
        self, target: Target, contract: Contract, given: dict[str, Any], supplies: Supplies
    ) -> None:
        self.target, self.contract, self.given, self.supplies = target, contract, given, supplies
        self._own_backend = _backend_of_class(target.owner)
        self.backend = self._own_backend or _backend_of(contract)
        self.widths = 0  # how many of a constructor's sizes we have chosen
        scope = Scope(contract.function.__globals__, {}, [])
        self._hints = {
            name: resolved(parameter.annotation, scope)
            for name, parameter in contract.signature.parameters.items()
        }
        self.watcher = Watcher(contract, target.location)
        parameters = contract.signature.parameters
        self.receiver = next(iter(parameters), None) if target.kind != "function" else None
        self.sized = _sized_parameters(contract)
        self._switches: list[Switch] = []

    @property
    def switches(self) -> list[Switch]:
        """Those that the code which has run so far could have read."""
        return named_in(self._switches, self.watcher.names_in_code())

    @property
    def is_jitted(self) -> bool:
        return any(type(layer).__name__ == "PjitFunction" for layer in self.target.layers)

    def factories(self) -> list[Any]:
        found = [value for value in self.given.values() if is_factory(value)]
        owner: Any = self.target.owner
        is_ours = self._builds_receiver and not self.supplies.examples.instance(owner)
        return [*found, owner] if is_ours else found

    @property
    def _builds_receiver(self) -> bool:
        if self.target.kind != "method" or self.target.name.endswith(".__init__"):
            return False
        return "self" not in self.given and self.receiver not in self.contract.parameters

    def plan(self, case: Case) -> Builder:
        """List the choices of union members in a case. Raises if an array can't be made."""
        builder = self._builder(case, lambda *_: None)
        self._arguments(builder, None)
        return builder

    def inspect_objects(
        self, case: Case, fixed: Sizes, look: Callable[[dict[str, Any], Subjects], None]
    ) -> None:
        """Build `self` and the other objects as a call would, and show them to `look`."""

        def build() -> None:
            subjects = self._subjects(fixed)
            with self.watcher.watching({}):
                arguments = self._arguments(self._builder(case, lambda *_: None), subjects)
            self._switches = switches_in(arguments, self._hints)
            look(arguments, subjects)

        self._evaluate(build)

    def call(self, case: Case) -> Evaluation:
        """The arguments are built twice: to list their arrays, and then around abstract ones."""
        listed: list[Any] = []
        self._arguments(self._builder(case, lambda *a: listed.append(self._array(case, *a))), None)
        streams = filter(stream_in, self.contract.parameters.values())
        streamed = {name for s in streams for a in array_nodes(s) for name in a.pattern.names}

        def run(abstract: list[Any]) -> None:
            given = iter(abstract)
            arrays = (next(given) if is_spec(array) else array for array in listed)
            builder = self._builder(case, lambda node, *_: self._placed(next(arrays), node))
            # `inspect_objects` has checked how they are built.
            arguments = self._arguments(builder, self._subjects(case.sizes))
            switched = case.switch.applied(arguments) if case.switch else contextlib.nullcontext()
            with switched, self.watcher.watching({name: case.sizes[name] for name in streamed}):
                self.watcher.is_called = True
                self._finish(self._invoke(arguments), arguments)

        self.watcher.failure = None
        return self._evaluate(run, list(filter(is_spec, listed)))

    def _evaluate(self, fn: Callable[..., None], *args: object) -> Evaluation:
        with warnings.catch_warnings(action="ignore"):
            return evaluate(fn, args, backend=self.backend)

    def _array(self, case: Case, node: ArrayNode, shape: tuple[Any, ...], dtype: str) -> object:
        """A spec, or a real array where the backend has no abstract one or values are wanted."""
        framework, fill = node.framework or self.backend, case.fill(node, dtype)
        if (
            framework == self.backend
            and fill is None
            and dtype != "key"
            and node.cls not in _NUMBERS
        ):
            return ShapeDtypeStruct(
                shape, fitting_dtype(node.pattern, dtype, case.sizes, framework)
            )
        anywhere = ArrayNode(replace(node.pattern, device=None), node.cls)
        return real_array(
            anywhere, shape, dtype, case.sizes, framework, 1 if fill is None else fill
        )

    def _placed(self, array: Any, node: ArrayNode) -> object:
        if framework_of(type(array)) != "torch":
            return array
        nn = sys.modules["torch.nn"]
        array = array.to(node.pattern.device or self._device)
        is_parameter = node.cls is nn.Parameter
        return nn.Parameter(array) if is_parameter else array

    @property
    def _device(self) -> str:
        """The device for tensors and weights that declare none: that of the other arguments."""
        nodes = [a for node in self.contract.parameters.values() for a in array_nodes(node)]
        declared = [array.pattern.device for array in nodes if array.pattern.device]
        return next((device for device in declared if device != "cpu"), "cpu")

    def _builder(self, case: Case, make_array: MakeArray) -> Builder:
        builder = Builder(case.sizes, make_array, case.picks)
        builder.texts, builder.framework = self._text, self._own_backend
        return builder

    def _text(self, path: str) -> str:
        """One that we made up might be taken for a path, and written to."""
        name = (re.findall(r"\w+", path) or [path])[-1]
        if isinstance(text := self.given.get(name), str):
            return text
        raise MissingError(
            f"the argument {path} has no spec or default, and is not given", name, str
        )

    def _subjects(self, sizes: Sizes) -> Subjects:
        return Subjects(self.supplies, self.given, self.backend, sizes, self.widths)

    def _arguments(self, builder: Builder, subjects: Subjects | None) -> dict[str, Any]:
        """Without `subjects`, no object is built."""
        contract, arguments = self.contract, dict[str, Any]()
        for name, parameter in contract.signature.parameters.items():
            key = "self" if name == self.receiver and self.target.kind == "method" else name
            plain, is_given = contract.plain.get(name), key in self.given
            is_table = isinstance(self.given.get(key), Entry)
            if is_given and (plain is not None or key == "self" or is_table):
                hint = self.target.owner if key == "self" else self._hints[name]
                arguments[name] = subjects and self._moved(subjects.given_value(key, hint))
            elif plain is None:
                arguments[name] = builder.build(contract.parameters[name], name)
            elif name == self.receiver:
                arguments[name] = subjects and self._receiver(subjects)
            elif name in self.sized:
                arguments[name] = builder.run_or_size(self.sized[name])
            elif parameter.kind in (_Parameter.VAR_POSITIONAL, _Parameter.VAR_KEYWORD):
                arguments[name] = () if parameter.kind is _Parameter.VAR_POSITIONAL else {}
            elif parameter.default is not _Parameter.empty:
                arguments[name] = builder.vary(plain, name, parameter.default)
            else:
                arguments[name] = self._plain(builder, name, subjects)
        return arguments

    def _moved(self, made: Any) -> object:
        return made.to(self._device) if self._device != "cpu" and is_torch_module(made) else made

    def _receiver(self, subjects: Subjects) -> object:
        owner: Any = self.target.owner
        if self._builds_receiver:
            return self._moved(subjects.receiver(owner))
        return owner if self.target.kind == "classmethod" else owner.__new__(owner)

    def _plain(self, builder: Builder, name: str, subjects: Subjects | None) -> object:
        """A value for a parameter without a spec. We make up none that could affect a shape."""
        node, hint = self.contract.plain[name], self._hints[name]
        cls = getattr(node, "cls", None)
        if isinstance(node, Instance) and cls.__module__.startswith("numpy.random"):
            return sys.modules["numpy"].random.default_rng(0)
        is_record = isinstance(node, Fields)
        if not is_record:
            made_up = dict(builder.made_up)
            with contextlib.suppress(CannotBuildError):
                value = builder.build(node, name)
                if builder.made_up == made_up:
                    return value
            builder.made_up = made_up
        if subjects is None:
            return None
        if (value := subjects.usual(self.contract.function, name, hint)) is not NOTHING:
            return self._moved(value)
        if is_record:
            return subjects.build(cls, name)
        message = f"the argument {name} has no spec or default, and is not given"
        raise MissingError(message, name, hint)

    def _invoke(self, arguments: dict[str, Any]) -> object:
        bound = inspect.BoundArguments(self.contract.signature, arguments)
        layers = self.target.layers
        receiver = arguments.get(self.receiver or "")
        if method := integrations.first_answer("bound_method", receiver, layers[0]):
            return method(*bound.args[1:], **bound.kwargs)
        kept = (f for f in layers if getattr(f, "__code__", None) and _is_kept(f))
        return next(kept, layers[-1])(*bound.args, **bound.kwargs)

    def _finish(self, result: Any, arguments: dict[str, Any]) -> None:
        """Run a coroutine to its end, and a stream for a few items."""
        if inspect.iscoroutine(result):
            result = asyncio.run(result)
        stream = stream_in(self.contract.result)
        if inspect.isgeneratorfunction(self.contract.function):  # the watcher checks its yields
            list(itertools.islice(result, _ITEMS_READ))
            result.close()
        elif stream is not None and not stream.holds_its_items(result):
            # An async generator has not started yet.
            begin, check = self.watcher.begin, self.contract.check_arguments
            watch = Watch(
                self.contract, stream, "yield", self.watcher.matcher or begin(check(arguments))
            )
            if isinstance(result, AsyncIterable):
                asyncio.run(_read_async(result, watch))
            elif isinstance(result, Iterable):
                list(map(watch.item, itertools.islice(result, _ITEMS_READ)))


async def _read_async(items: AsyncIterable[Any], watch: Watch) -> None:
    async for item in items:
        watch.item(item)
        if watch.count == _ITEMS_READ:
            return


def _sized_parameters(contract: Contract) -> dict[str, str]:
    """The dim that each plain parameter stands for.

    A strict annotation binds none without braces, but a name that only the result has is a size.
    """

    def names(nodes: Iterable[Any]) -> set[str]:
        return {name for node in nodes for a in array_nodes(node) for name in a.pattern.names}

    only_in_result = names([contract.result]) - names(contract.parameters.values())
    implied = {
        name: name
        for name, node in contract.plain.items()
        if name in only_in_result and getattr(node, "cls", None) is int
        if contract.signature.parameters[name].default is _Parameter.empty
    }
    return implied | {s.parameter: s.name for s in contract.size_arguments if not s.attributes}


def _is_kept(wrapper: Any) -> bool:
    return wrapper.__code__.co_name in _KEPT_WRAPPERS


def _backend_of_class(owner: type | None) -> str | None:
    """A module is built under its own framework, whatever its annotations allow."""
    packages = {base.__module__.partition(".")[0] for base in getattr(owner, "__mro__", ())}
    if not packages.isdisjoint(integrations.catalog.DEFINE_JAX_MODULES):
        packages.add("jax")
    return next((backend for backend in _PREFERENCE if backend in packages), None)


def _backend_of(contract: Contract) -> str:
    """The framework of the arguments, or else of the result, the body or the module."""
    names = contract.function.__globals__.items()
    modules = {name: v.__name__.partition(".")[0] for name, v in names if inspect.ismodule(v)}
    for found in (
        _frameworks(contract.parameters.values()),
        _frameworks([contract.result]),
        set(map(modules.get, contract.function.__code__.co_names)),
        set(modules.values()),
    ):
        for backend in _PREFERENCE:
            if backend in found:
                return backend
    return "numpy"


def _frameworks(nodes: Iterable[Any]) -> set[str | None]:
    return {array.framework for node in nodes for array in array_nodes(node)}
