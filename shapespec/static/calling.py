"""One call of a target on abstract arguments."""

from __future__ import annotations

import asyncio
import contextlib
import enum
import inspect
import itertools
import sys
import warnings
from collections.abc import AsyncIterable, Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from shapespec import integrations
from shapespec.contracts.arrays import framework_of, is_spec
from shapespec.contracts.building import CannotBuildError, MakeArray
from shapespec.contracts.containers import Each, Fields, Leaves
from shapespec.contracts.nodes import ArrayNode, Node, OneOf, array_nodes
from shapespec.contracts.scopes import Scope
from shapespec.contracts.signature import Contract
from shapespec.contracts.streams import Watch, stream_in
from shapespec.core.dims.expressions import Sizes
from shapespec.shapes.eval_shape import evaluate
from shapespec.shapes.evaluation import Evaluation
from shapespec.static.absent import Absences, is_absent
from shapespec.static.arguments import Arguments, has_constructor, resolved
from shapespec.static.arrays import Arrays, Values
from shapespec.static.budget import Allowance
from shapespec.static.given import Entry, given_for, is_factory
from shapespec.static.given_specs import take_specs
from shapespec.static.made_up import Numbers
from shapespec.static.sizes import is_torch_module, stem
from shapespec.static.subjects import NOTHING, Subjects, Supplies
from shapespec.static.switches import Switch, named_in, switches_in
from shapespec.static.targets import Target
from shapespec.static.watching import Watcher

_Parameter = inspect.Parameter
_ITEMS_READ = 3
_PREFERENCE = ("torch", "jax", "numpy")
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


class Caller:
    def __init__(
        self, target: Target, supplies: Supplies, allowance: Allowance, numbers: Numbers
    ) -> None:
        assert target.contract is not None
        self.target, self.supplies, self.numbers = target, supplies, numbers
        self.given = given_for(target, supplies.given)
        contract = self.contract = take_specs(target.contract, self.given)
        self._is_constructor = target.name.endswith(".__init__")
        if self._is_constructor:  # it needs an object that has not been built yet
            self.given.pop("self", None)
        self._own_backend = _backend_of_class(target.owner)
        self.backend = self._own_backend or _backend_of(contract)
        self.widths = 0  # how many of a constructor's sizes we have chosen
        scope = Scope(contract.function.__globals__, {}, [])
        self._hints = {
            name: resolved(parameter.annotation, scope)
            for name, parameter in contract.signature.parameters.items()
        }
        self.watcher = Watcher(contract, target.location, allowance)
        parameters = contract.signature.parameters
        self.receiver = next(iter(parameters), None) if target.kind != "function" else None
        self.sized = _sized_parameters(contract)
        self._switches: list[Switch] = []
        self.absences = Absences()
        # A script or a test knows the keys that an annotation leaves open.
        self._as_passed = {
            name
            for name, node in contract.parameters.items()
            if _has_open_keys(node) and supplies.examples.argument(contract.function, name)
        }
        # The parameters whose arrays we make. The others are objects, with sizes of their own.
        self.specified = {
            name: node
            for name, node in contract.parameters.items()
            if not has_constructor(node) and not (name == "self" and name in self.given)
            if not isinstance(self.given.get(name), Entry) and name not in self._as_passed
        }

    @property
    def switches(self) -> list[Switch]:
        """Those that the code which has run so far could have read."""
        return named_in(self._switches, self.watcher.names_in_code())

    @property
    def is_jitted(self) -> bool:
        return any(
            type(layer).__name__ == "PjitFunction" or integrations.first_answer("is_jitted", layer)
            for layer in self.target.layers
        )

    def factories(self) -> list[Any]:
        found = [value for value in self.given.values() if is_factory(value)]
        owner: Any = self.target.owner
        is_ours = self._builds_receiver and not self.supplies.examples.instance(owner)
        return [*found, owner] if is_ours else found

    @property
    def _builds_receiver(self) -> bool:
        if self.target.kind != "method" or self._is_constructor:
            return False
        return "self" not in self.given and self.receiver not in self.specified

    def plan(self, case: Case) -> Arguments:
        """List the choices of union members in a case. Raises if an array can't be made."""
        builder = self._builder(case, lambda *_: None, None)
        self._arguments(builder)
        return builder

    def inspect_objects(
        self, case: Case, fixed: Sizes, look: Callable[[dict[str, Any], Subjects], None]
    ) -> None:
        """Build `self` and the other objects as a call would, and show them to `look`."""

        def build() -> None:
            subjects = self._subjects(Arrays(self.backend, fixed))
            with self.watcher.watching({}):
                arguments = self._arguments(self._builder(case, lambda *_: None, subjects))
            arguments = {k: None if is_absent(v) else v for k, v in arguments.items()}
            if self._is_constructor:  # there is nothing to see in its object yet
                arguments[self.receiver or ""] = None
            self._switches = switches_in(arguments, self._hints)
            look(arguments, subjects)

        self.watcher.forget()
        with warnings.catch_warnings(action="ignore"):
            evaluate(lambda: Arrays(self.backend, fixed).run(build), backend=self.backend)

    def call(self, case: Case, values: Values = "unknown") -> Evaluation:
        """The arguments are built twice: to list their arrays, and then around abstract ones."""
        self.watcher.forget()
        self.absences = Absences()
        arrays = Arrays(self.backend, case.sizes, values, case.end)
        listed: list[Any] = []
        self._arguments(self._builder(case, lambda *a: listed.append(arrays.describe(*a)), None))
        streams = filter(stream_in, self.contract.parameters.values())
        streamed = {name for s in streams for a in array_nodes(s) for name in a.pattern.names}

        def call(abstract: list[Any]) -> None:
            given = iter(abstract)
            made = (next(given) if is_spec(array) else array for array in listed)
            # `inspect_objects` has checked how the objects are built.
            builder = self._builder(
                case, lambda node, *_: self._placed(next(made), node), self._subjects(arrays)
            )
            arguments = self._arguments(builder)
            switched = case.switch.applied(arguments) if case.switch else contextlib.nullcontext()
            with switched, self.watcher.watching({name: case.sizes[name] for name in streamed}):
                self.watcher.is_called = True
                self._finish(self._invoke(arguments), arguments)

        def run(abstract: list[Any]) -> None:
            # Under the function's own `jit`, a branch on a value is a fault.
            call(abstract) if self.is_jitted else arrays.run(lambda: call(abstract))

        with warnings.catch_warnings(action="ignore"):
            if not arrays.are_real:
                return evaluate(run, (list(filter(is_spec, listed)),), backend=self.backend)
            run([])
            return Evaluation()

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

    def _builder(self, case: Case, make_array: MakeArray, subjects: Subjects | None) -> Arguments:
        builder = Arguments(case.sizes, make_array, case.picks, self.given, self.numbers, subjects)
        builder.framework = self._own_backend
        return builder

    def _subjects(self, arrays: Arrays) -> Subjects:
        return Subjects(
            self.supplies,
            self.given,
            arrays,
            self.numbers,
            self.absences,
            arrays.sizes,
            self.widths,
            self.contract.signature.parameters,
        )

    def _arguments(self, builder: Arguments) -> dict[str, Any]:
        contract, subjects, arguments = self.contract, builder.subjects, dict[str, Any]()
        for name, parameter in contract.signature.parameters.items():
            key = "self" if name == self.receiver and self.target.kind == "method" else name
            plain, is_given = contract.plain.get(name), key in self.given
            is_table = isinstance(self.given.get(key), Entry)
            if is_given and (plain is not None or key == "self" or is_table):
                hint = self.target.owner if key == "self" else self._hints[name]
                arguments[name] = subjects and self._moved(subjects.given_value(key, hint))
            elif name in self._as_passed:
                arguments[name] = subjects and subjects.passed(contract.function, name)
            elif plain is None:
                arguments[name] = builder.build(contract.parameters[name], name)
            elif name == self.receiver:
                arguments[name] = subjects and self._receiver(subjects)
            elif name in self.sized:
                arguments[name] = builder.run_or_size(self.sized[name])
            elif parameter.kind in (_Parameter.VAR_POSITIONAL, _Parameter.VAR_KEYWORD):
                arguments[name] = () if parameter.kind is _Parameter.VAR_POSITIONAL else {}
            elif parameter.default is not _Parameter.empty:
                arguments[name] = builder.optional(
                    plain, self._hints[name], name, parameter.default
                )
            else:
                arguments[name] = self._plain(builder, name)
        return arguments

    def _moved(self, made: Any) -> object:
        return made.to(self._device) if self._device != "cpu" and is_torch_module(made) else made

    def _receiver(self, subjects: Subjects) -> object:
        owner: Any = self.target.owner
        if self._builds_receiver:
            # The one that was called with the arguments that we take from the same call.
            seen = subjects.passed(self.contract.function, self.receiver or "")
            if seen is NOTHING:
                seen = subjects.or_absent(lambda: subjects.instance(owner, "self"))
            return self._moved(seen)
        return owner if self.target.kind == "classmethod" else owner.__new__(owner)

    def _plain(self, builder: Arguments, name: str) -> object:
        """A value for a parameter without a spec or a default."""
        node, hint, subjects = self.contract.plain[name], self._hints[name], builder.subjects
        function, cls = self.contract.function, getattr(node, "cls", None)
        dims = [dim for dim in builder.sizes if dim[0] != "*" and stem(dim) == stem(name)]
        if cls is int and dims and self.numbers.takes_dims:
            self.numbers.named.add(name)
            return builder.sizes[name if name in dims else dims[0]]
        is_seen = self.supplies.examples.argument(function, name) is not None
        if isinstance(node, OneOf) or cls in (bool, float) or isinstance(cls, enum.EnumType):
            return builder.build(node, name)
        if subjects is None:
            with contextlib.suppress(CannotBuildError):  # to list its choices
                return None if is_seen or isinstance(node, Fields) else builder.build(node, name)
            return None
        if (value := subjects.usual(function, name, hint)) is not NOTHING:
            return self._moved(value)
        if isinstance(node, Fields):
            return subjects.or_absent(lambda: subjects.instance(node.cls, name))
        return self._moved(subjects.or_absent(lambda: builder.plain(node, hint, name)))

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


def _has_open_keys(node: Node) -> bool:
    return isinstance(node, Leaves) or (isinstance(node, Each) and node.is_mapping)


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
