"""One call of a target on abstract arguments."""

from __future__ import annotations

import asyncio
import inspect
import itertools
import sys
import warnings
from collections.abc import AsyncIterable, Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from shapespec.backends.evaluation import Evaluation
from shapespec.contracts.arrays import framework_of
from shapespec.contracts.building import Builder, CannotBuildError
from shapespec.contracts.examples import fitting_dtype, real_array
from shapespec.contracts.expressions import Sizes
from shapespec.contracts.nodes import ArrayNode, Instance, array_nodes
from shapespec.contracts.signature import Contract
from shapespec.contracts.streams import Watch, stream_in
from shapespec.core.struct import ShapeDtypeStruct
from shapespec.tracing.eval_shape import evaluate
from shapespec.tracing.static.subjects import built, is_factory
from shapespec.tracing.static.targets import Target
from shapespec.tracing.static.watching import Watcher

_Parameter = inspect.Parameter
_ITEMS_READ = 3
_PREFERENCE = ("torch", "jax", "numpy")
_NUMBERS = (bool, int, float, complex)
# These decorators change how the body runs; others, such as `jit` or `vmap`, change the arguments.
_KEPT_WRAPPERS = ("decorate_context", "decorate_autocast")


@dataclass(frozen=True)
class Case:
    """Sizes, and a pick among the alternatives of each union. `label` says what is special."""

    sizes: Sizes
    picks: Mapping[str, int] = field(default_factory=dict)
    label: str = ""


class Caller:
    def __init__(self, target: Target, contract: Contract, given: dict[str, Any]) -> None:
        self.target, self.contract, self.given = target, contract, given
        self.backend = _backend_of(target, contract)
        self.watcher = Watcher(contract, target.location)
        parameters = contract.signature.parameters
        self.receiver = next(iter(parameters), None) if target.kind != "function" else None

    @property
    def is_jitted(self) -> bool:
        return any(type(layer).__name__ == "PjitFunction" for layer in self.target.layers)

    def factories(self) -> list[Any]:
        found = [value for value in self.given.values() if is_factory(value)]
        return [*found, self.target.owner] if self._builds_receiver else found

    @property
    def _builds_receiver(self) -> bool:
        if self.target.kind != "method" or self.target.name.endswith(".__init__"):
            return False
        return "self" not in self.given and self.receiver not in self.contract.parameters

    def plan(self, case: Case) -> tuple[Builder, list[ShapeDtypeStruct]]:
        """The arrays that a case needs. Raises if some argument can't be made."""
        specs = []

        def note(node: ArrayNode, shape: tuple[Any, ...], dtype: str) -> None:
            if self._is_abstract(node, dtype):
                dtype = fitting_dtype(node.pattern, dtype, case.sizes, self.backend)
                specs.append(ShapeDtypeStruct(shape, dtype))

        builder = Builder(case.sizes, note, case.picks)
        self._arguments(builder, lambda *_: None)
        return builder, specs

    def inspect_objects(self, sizes: Sizes, look: Callable[[dict[str, Any]], None]) -> None:
        """Build `self` and the other objects as a call would, and show them to `look`."""
        builder = Builder(sizes, lambda *_: None)
        self._evaluate(lambda: look(self._arguments(builder, self._object(sizes))))

    def call(self, case: Case) -> Evaluation:
        def run(arrays: list[Any]) -> None:
            remaining = iter(arrays)
            builder = Builder(case.sizes, self._array_maker(remaining, case.sizes), case.picks)
            arguments = self._arguments(builder, self._object(case.sizes))
            streams = filter(stream_in, self.contract.parameters.values())
            names = {name for s in streams for a in array_nodes(s) for name in a.pattern.names}
            with self.watcher.watching({name: case.sizes[name] for name in names}):
                self._finish(self._invoke(arguments), arguments)

        self.watcher.failure = None
        return self._evaluate(run, self.plan(case)[1])

    def _evaluate(self, fn: Callable[..., None], *args: Any) -> Evaluation:
        with warnings.catch_warnings(action="ignore"):
            return evaluate(fn, args, backend=self.backend)

    def _is_abstract(self, node: ArrayNode, dtype: str) -> bool:
        framework = (node.cls and framework_of(node.cls)) or self.backend
        return framework == self.backend and dtype != "key" and node.cls not in _NUMBERS

    def _array_maker(self, arrays: Iterator[Any], sizes: Sizes) -> Any:
        def make(node: ArrayNode, shape: tuple[Any, ...], dtype: str) -> Any:
            if not self._is_abstract(node, dtype):
                return real_array(node, shape, dtype, sizes, node.cls and framework_of(node.cls))
            array = next(arrays)
            if self.backend != "torch":
                return array
            array = array.to(node.pattern.device or self._device)
            return node.cls(array) if node.cls is sys.modules["torch.nn"].Parameter else array

        return make

    @property
    def _device(self) -> str:
        """Tensors and weights whose device is open go where the declared ones are."""
        nodes = [a for node in self.contract.parameters.values() for a in array_nodes(node)]
        declared = [array.pattern.device for array in nodes if array.pattern.device]
        return next((device for device in declared if device != "cpu"), "cpu")

    def _object(self, sizes: Sizes) -> Callable[[str, Any], Any]:
        def make(name: str, factory: Any) -> Any:
            made = built(factory, {**sizes, **self.given}, name)
            on_device = self.backend == "torch" and isinstance(made, sys.modules["torch.nn"].Module)
            return made.to(self._device) if on_device and self._device != "cpu" else made

        return make

    def _arguments(self, builder: Builder, make: Callable[[str, Any], Any]) -> dict[str, Any]:
        contract, arguments = self.contract, {}
        sized = {s.parameter: s.name for s in contract.size_arguments if not s.attributes}
        for name, parameter in contract.signature.parameters.items():
            key = "self" if name == self.receiver and self.target.kind == "method" else name
            plain = contract.plain.get(name)
            if key in self.given and (plain is not None or key == "self"):
                value = self.given[key]
                factory = is_factory(value, parameter.annotation)
                arguments[name] = make(name, value) if factory else value
            elif plain is None:
                arguments[name] = builder.build(contract.parameters[name], name)
            elif name == self.receiver:
                arguments[name] = self._receiver(make)
            elif name in sized:
                arguments[name] = builder.run_or_size(sized[name])
            elif parameter.kind in (_Parameter.VAR_POSITIONAL, _Parameter.VAR_KEYWORD):
                arguments[name] = () if parameter.kind is _Parameter.VAR_POSITIONAL else {}
            elif parameter.default is not _Parameter.empty:
                arguments[name] = parameter.default
            else:
                arguments[name] = self._plain(builder, name, make)
        return arguments

    def _receiver(self, make: Callable[[str, Any], Any]) -> Any:
        owner: Any = self.target.owner
        if self._builds_receiver:
            return make("self", owner)
        return owner if self.target.kind == "classmethod" else owner.__new__(owner)

    def _plain(self, builder: Builder, name: str, make: Callable[[str, Any], Any]) -> Any:
        """Only what has few values, or can't decide a shape, is made up."""
        node = self.contract.plain[name]
        cls = getattr(node, "cls", None)
        if hasattr(cls, "__dataclass_fields__"):
            return make(name, cls)
        if isinstance(node, Instance) and cls.__module__.startswith("numpy.random"):
            return sys.modules["numpy"].random.default_rng(0)
        made_up = len(builder.made_up)
        try:
            value = builder.build(node, name)
            if len(builder.made_up) == made_up and cls not in (str, bytes):
                return value
        except CannotBuildError:
            pass
        raise CannotBuildError(f"the argument {name} has no spec or default, and is not given")

    def _invoke(self, arguments: dict[str, Any]) -> Any:
        bound = inspect.BoundArguments(self.contract.signature, arguments)  # type: ignore[arg-type]
        layers = self.target.layers
        receiver = arguments.get(self.receiver or "")
        if isinstance(receiver, getattr(sys.modules.get("flax.linen"), "Module", ())):
            key = sys.modules["jax"].random.key(0)
            streams = {"params": key, "dropout": key}
            call = receiver.init_with_output
            return call(streams, *bound.args[1:], method=layers[0], **bound.kwargs)[0]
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


def _is_kept(wrapper: Any) -> bool:
    return wrapper.__code__.co_name in _KEPT_WRAPPERS


def _backend_of(target: Target, contract: Contract) -> str:
    """The framework of the arguments, or else of the result, the class or the module."""
    owner = target.owner.__mro__ if target.owner else ()
    packages = {base.__module__.partition(".")[0].replace("flax", "jax") for base in owner}
    modules = (v for v in contract.function.__globals__.values() if inspect.ismodule(v))
    for found in (
        _frameworks(contract.parameters.values()) | packages,
        _frameworks([contract.result]),
        {module.__name__.partition(".")[0] for module in modules},
    ):
        for backend in _PREFERENCE:
            if backend in found:
                return backend
    return "numpy"


def _frameworks(nodes: Iterable[Any]) -> set[str | None]:
    return {framework_of(a.cls) for node in nodes for a in array_nodes(node) if a.cls}
