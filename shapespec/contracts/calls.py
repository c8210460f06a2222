"""The wrappers that enforce a function's contract on each call."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

from shapespec.contracts.compiling import run_when_compiling
from shapespec.contracts.containers import Either, Stream
from shapespec.contracts.hints import enforced_node
from shapespec.contracts.matching import Matcher
from shapespec.contracts.nodes import ANYTHING, JOINT, LATER, Node, finish
from shapespec.contracts.scopes import warn_of_missing
from shapespec.contracts.signature import Contract, SizeArgument
from shapespec.contracts.streams import Watch, stream_in
from shapespec.core.dims import own_size
from shapespec.core.dims.expressions import Sizes

_Parameter = inspect.Parameter
_NOT_POSITIONAL = 1 << 30
_Args = tuple[Any, ...]
_Kwargs = dict[str, Any]


class _SizeNode(Node):
    """Lets the quick check bind a plain int argument as it binds an array's axes."""

    def __init__(self, source: SizeArgument) -> None:
        self.source = source

    def fits(self, value: object, sizes: Sizes) -> bool:
        size = self.source.read(value)
        if self.source.name[0] == "*" or type(size) is not int:
            return False
        sizes[self.source.name] = size
        return True


class Guard:
    """A function's contract, read again on the first call if a name was not yet defined."""

    def __init__(
        self, fn: Callable[..., Any], local_names: Mapping[str, Any], owner: type | None
    ) -> None:
        self.fn, self._local_names, self._owner = fn, local_names, owner
        self.is_from_hook = False  # then nobody has said that its annotations hold a spec
        self._read()
        self.provisional = bool(self.contract.missing)

    def read_again(self) -> None:
        if self.provisional:
            self._read()
            self.provisional = False
            if not self.is_from_hook:
                warn_of_missing(self.contract.missing, f"{self.contract.name}()")

    def _read(self) -> None:
        contract = self.contract = Contract(self.fn, self._local_names, self._owner, enforced_node)
        parameters = contract.signature.parameters
        nodes = [(source.parameter, _SizeNode(source)) for source in contract.size_arguments]
        # For each thing to check: where it is among the arguments, its default, and its node.
        self.slots = [
            (_position(parameters, name), name, parameters[name].default, node)
            for name, node in (*nodes, *contract.parameters.items())
        ]
        gathers = (_Parameter.VAR_POSITIONAL, _Parameter.VAR_KEYWORD)
        self.quick = not any(parameters[name].kind in gathers for _, name, _, _ in self.slots)
        self.quick &= not any(map(stream_in, (contract.result, *contract.parameters.values())))
        # A decorator such as `contextmanager` returns something else than the generator.
        is_generator = (inspect.isgeneratorfunction, inspect.isasyncgenfunction)
        self.result = contract.result
        if any(test(contract.function) and not test(self.fn) for test in is_generator):
            self.result = Either([contract.result, ANYTHING])

    def enter(self, args: _Args, kwargs: _Kwargs) -> tuple[Matcher, _Args, _Kwargs]:
        """Check the arguments thoroughly. Iterators among them come back wrapped."""
        self.read_again()
        contract = self.contract
        bound = self._bound(args, kwargs)
        if bound is None:  # the call itself will say what is wrong, in Python's own words
            return Matcher(), args, kwargs
        matcher = contract.check_arguments(self._with_defaults(bound))
        for name, node in contract.parameters.items():
            if (stream := stream_in(node)) and name in bound.arguments:
                watch = Watch(contract, stream, name, matcher)
                bound.arguments[name] = watch.around(bound.arguments[name])
                args, kwargs = bound.args, bound.kwargs
        return matcher, args, kwargs

    def leave(self, result: object, matcher: Matcher) -> Any:
        self.contract.check(self.result, result, "return", matcher)
        stream = stream_in(self.result)
        return Watch(self.contract, stream, "yield", matcher).around(result) if stream else result

    def recall(self, sizes: Sizes, args: _Args, kwargs: _Kwargs) -> Matcher:
        """The quick check keeps no origins, so find them again. The function may have changed
        its arguments meanwhile, so only `sizes` counts."""
        matcher, again = Matcher(), Matcher()
        if (bound := self._bound(args, kwargs)) is not None:
            again.try_out(
                functools.partial(self.contract.walk_arguments, self._with_defaults(bound))
            )
        matcher.sizes = {name: own_size(size) for name, size in sizes.items() if name[0] != JOINT}
        matcher.keep_open_from(again)
        for name, origin in again.origins.items():
            if name in sizes and str(sizes[name]) == str(again.sizes[name]):
                matcher.origins[name] = origin
        return matcher

    def watch_yields(self, matcher: Matcher) -> Watch:
        stream = stream_in(self.result) or Stream(object, ANYTHING)
        return Watch(self.contract, stream, "yield", matcher)

    def _bound(self, args: _Args, kwargs: _Kwargs) -> inspect.BoundArguments | None:
        try:
            return self.contract.signature.bind(*args, **kwargs)
        except TypeError:
            return None

    def _with_defaults(self, bound: inspect.BoundArguments) -> dict[str, Any]:
        complete = inspect.BoundArguments(bound.signature, bound.arguments.copy())
        complete.apply_defaults()
        return dict(complete.arguments)


def guarded(guard: Guard) -> Callable[..., Any]:
    """A wrapper of the same kind as the function: plain, generator, coroutine or both."""
    fn = guard.fn
    if inspect.isgeneratorfunction(fn):
        wrapper = _generator_wrapper(guard, fn)
    elif inspect.isasyncgenfunction(fn):
        wrapper = _async_generator_wrapper(guard, fn)
    elif inspect.iscoroutinefunction(fn):
        wrapper = _coroutine_wrapper(guard, fn)
    else:
        wrapper = _plain_wrapper(guard, fn)
    # `torch.compile` counts its recompilations by code object, so each wrapper needs its own.
    wrapper.__code__ = wrapper.__code__.replace(co_name=f"checked {guard.contract.name}")
    return functools.update_wrapper(wrapper, fn)


def _plain_wrapper(guard: Guard, fn: Callable[..., Any]) -> Callable[..., Any]:
    provisional = guard.provisional

    @run_when_compiling
    def prepare() -> None:
        guard.read_again()

    def wrapper(*args: object, **kwargs: object) -> Any:
        if provisional:
            prepare()
        sizes: Sizes = {}
        fits = guard.quick
        try:
            count = len(args)
            for position, name, default, node in guard.slots if fits else ():
                value = args[position] if position < count else kwargs.get(name, default)
                if not node.fits(value, sizes) and not (value is None and default is None):
                    fits = False
                    break
            if fits and LATER in sizes:
                fits = finish(sizes)
        except Exception:  # the thorough check says what is wrong
            fits = False
        if not fits:
            if getattr(wrapper, "__no_type_check__", False):  # which may be applied after us
                return fn(*args, **kwargs)
            matcher, args, kwargs = guard.enter(args, kwargs)
            return guard.leave(fn(*args, **kwargs), matcher)
        result = fn(*args, **kwargs)
        bound = len(sizes)
        try:
            if guard.result.fits(result, sizes) and (LATER not in sizes or finish(sizes)):
                return result
        except Exception:
            pass
        if getattr(wrapper, "__no_type_check__", False):
            return result
        return guard.leave(result, guard.recall(dict(list(sizes.items())[:bound]), args, kwargs))

    return wrapper


def _generator_wrapper(guard: Guard, fn: Callable[..., Any]) -> Callable[..., Any]:
    def wrapper(*args: object, **kwargs: object) -> Any:
        matcher, args, kwargs = guard.enter(args, kwargs)
        return (yield from guard.watch_yields(matcher).generator(fn(*args, **kwargs)))

    return wrapper


def _async_generator_wrapper(guard: Guard, fn: Callable[..., Any]) -> Callable[..., Any]:
    async def wrapper(*args: object, **kwargs: object) -> Any:
        matcher, args, kwargs = guard.enter(args, kwargs)
        inner = guard.watch_yields(matcher).async_generator(fn(*args, **kwargs))
        resume: Any = inner.asend
        given = None
        while True:  # there is no `yield from` for async generators
            try:
                value = await resume(given)
            except StopAsyncIteration:
                return
            try:
                resume, given = inner.asend, (yield value)
            except BaseException as error:
                resume, given = inner.athrow, error

    return wrapper


def _coroutine_wrapper(guard: Guard, fn: Callable[..., Any]) -> Callable[..., Any]:
    async def wrapper(*args: object, **kwargs: object) -> Any:
        matcher, args, kwargs = guard.enter(args, kwargs)
        return guard.leave(await fn(*args, **kwargs), matcher)

    return wrapper


def _position(parameters: Mapping[str, _Parameter], name: str) -> int:
    keyword_only = parameters[name].kind is _Parameter.KEYWORD_ONLY
    return _NOT_POSITIONAL if keyword_only else list(parameters).index(name)
