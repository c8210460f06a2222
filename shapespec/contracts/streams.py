"""Checking the items of iterators and generators as they come."""

from __future__ import annotations

import inspect
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Generator, Iterator
from typing import Any

from shapespec.contracts.containers import Either, Stream
from shapespec.contracts.matching import Matcher
from shapespec.contracts.nodes import LATER, Node, finish
from shapespec.contracts.signature import Contract


def stream_in(node: Node) -> Stream | None:
    """The node if it is a stream, or the stream that it may be."""
    options = node.options if isinstance(node, Either) else [node]
    streams = [option for option in options if isinstance(option, Stream)]
    return streams[0] if len(streams) == 1 else None


class Watch:
    """Checks what passes through one stream, with the dims of the call that it belongs to."""

    def __init__(self, contract: Contract, node: Stream, label: str, matcher: Matcher) -> None:
        self.contract, self.node, self.label, self.matcher = contract, node, label, matcher
        self.count = 0

    def item(self, value: object) -> Any:
        self.count += 1
        return self._checked(self.node.item, value, f"{self.label}[{self.count - 1}]")

    def sent(self, value: object) -> Any:
        return value if value is None else self._checked(self.node.sent, value, "the sent value")

    def result(self, value: object) -> Any:
        return self._checked(self.node.result, value, "return")

    def _checked(self, node: Node, value: object, path: str) -> object:
        sizes = dict(self.matcher.sizes)
        try:
            fits = self.matcher.is_plain and node.fits(value, sizes)
            fits = fits and (LATER not in sizes or finish(sizes))
        except Exception:
            fits = False
        if not fits or len(sizes) > len(self.matcher.sizes):  # a new dim needs its origin
            self.contract.check(node, value, path, self.matcher)
        return value

    def around(self, value: object) -> Any:
        """A stand-in that checks the items of `value` when they are read."""
        if self.node.holds_its_items(value) or not isinstance(value, self.node.cls):
            return value
        if inspect.isgenerator(value):
            return self.generator(value)
        if inspect.isasyncgen(value):
            return self.async_generator(value)
        if inspect.iscoroutine(value):
            return self._awaited(value)
        if isinstance(value, Awaitable):  # a task or a future must stay itself
            return value
        return _proxy_class(type(value))(value, self)

    def generator(self, inner: Generator[Any, Any, Any]) -> Generator[Any, Any, Any]:
        resume: Any = inner.send
        given = None
        try:
            while True:
                try:
                    value = resume(given)
                except StopIteration as end:
                    return self.result(end.value)
                self.item(value)
                try:
                    resume, given = inner.send, (yield value)
                except GeneratorExit:
                    raise
                except BaseException as error:
                    resume, given = inner.throw, error
                else:
                    self.sent(given)
        finally:
            inner.close()

    async def async_generator(self, inner: AsyncGenerator[Any, Any]) -> AsyncGenerator[Any, Any]:
        resume: Any = inner.asend
        given = None
        try:
            while True:
                try:
                    value = await resume(given)
                except StopAsyncIteration:
                    return
                self.item(value)
                try:
                    resume, given = inner.asend, (yield value)
                except GeneratorExit:
                    raise
                except BaseException as error:
                    resume, given = inner.athrow, error
                else:
                    self.sent(given)
        finally:
            await inner.aclose()

    async def _awaited(self, inner: Awaitable[Any]) -> object:
        return self.result(await inner)


class _Proxy:
    """Passes for the iterable that it wraps, so a DataLoader keeps its `len()` and attributes."""

    __slots__ = ("__wrapped__", "_shapespec_watch")
    __wrapped__: Any
    _shapespec_watch: Watch

    def __init__(self, wrapped: Any, watch: Watch) -> None:
        object.__setattr__(self, "__wrapped__", wrapped)
        object.__setattr__(self, "_shapespec_watch", watch)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self.__wrapped__)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__wrapped__, name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self.__wrapped__, name, value)

    def __repr__(self) -> str:
        return repr(self.__wrapped__)

    def __reduce_ex__(self, protocol: object) -> Any:
        return next, (iter([self.__wrapped__]),)


def _iter(self: _Proxy) -> Iterator[Any]:
    inner = iter(self.__wrapped__)
    return self if inner is self.__wrapped__ else map(self._shapespec_watch.item, inner)


async def _aiter(self: _Proxy) -> AsyncIterator[Any]:
    async for item in self.__wrapped__:
        yield self._shapespec_watch.item(item)


async def _anext(self: _Proxy) -> object:
    return self._shapespec_watch.item(await anext(self.__wrapped__))


_CHECKING_METHODS = {
    "__iter__": _iter,
    "__next__": lambda self: self._shapespec_watch.item(next(self.__wrapped__)),
    "__aiter__": _aiter,
    "__anext__": _anext,
}
_FORWARDED = ("__len__", "__getitem__", "__bool__", "__enter__", "__exit__", "__call__")
_proxy_classes: dict[tuple[str, ...], type] = {}  # at most one for each subset of the methods


def _proxy_class(cls: type) -> type:
    names = tuple(
        name
        for name in (*_CHECKING_METHODS, *_FORWARDED)
        if any(name in vars(c) for c in cls.__mro__)
    )
    if names not in _proxy_classes:
        methods = {name: _CHECKING_METHODS.get(name) or _forwarded(name) for name in names}
        _proxy_classes[names] = type("CheckedIterable", (_Proxy,), {"__slots__": (), **methods})
    return _proxy_classes[names]


def _forwarded(name: str) -> object:
    return lambda self, *args, **kwargs: getattr(self.__wrapped__, name)(*args, **kwargs)
