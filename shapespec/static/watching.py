"""Enforcing the contract of each annotated function that runs, decorated or not.

A trace function sees every call, whatever holds the function: `jit`, a table or a closure. It
also knows the line of the `return` that gave a wrong result.
"""

from __future__ import annotations

import ast
import contextlib
import copy
import dis
import inspect
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from types import CodeType, FrameType, FunctionType
from typing import Any

from shapespec.contracts.errors import ContractError
from shapespec.contracts.matching import Matcher
from shapespec.contracts.nodes import ANYTHING, Node
from shapespec.contracts.signature import Contract
from shapespec.contracts.streams import Watch, stream_in
from shapespec.core.code import original_code
from shapespec.core.dims.expressions import Sizes
from shapespec.core.errors import ShapeSpecError
from shapespec.core.trees import is_array
from shapespec.report.findings import Finding
from shapespec.report.locations import Location, is_user_file, location_of
from shapespec.run.job.statements import Progress
from shapespec.run.kernel.tracing import trace_user_code
from shapespec.static.budget import Allowance
from shapespec.static.locals import Locals
from shapespec.static.targets import contract_in, layers_of


@dataclass
class Breach:
    """A broken contract. The call goes on, so that a wrong annotation hides no fault after it."""

    finding: Finding
    lines: int  # that had run by then
    has_returned: bool
    is_harmless: bool = False  # a call around it has still returned what it promised


class Watcher:
    """Checks contracts during one call."""

    def __init__(self, contract: Contract, location: Location, allowance: Allowance) -> None:
        self.breaches: list[Breach] = []
        self.called: set[Location] = set()  # the annotated functions, by their first lines
        self._allowance = allowance
        self.matcher: Matcher | None = None  # the dims of the outermost call
        self.last_exit = self._definition = location
        self.built_for: Sizes = {}  # the sizes that its objects have fixed
        self.is_called = False  # or its arguments are still being built
        self.has_returned = False
        self.lines = 0  # of the user's that have run, which says how far a call got
        self.nodes: dict[ast.AST, Node | None] = {}  # of the annotations on locals
        self._streamed: Sizes = {}
        self._fitted: dict[int, object] = {}
        self._code = contract.function.__code__
        self._contracts: dict[CodeType, Contract | None] = {self._code: contract}

    @property
    def breach(self) -> Breach | None:
        """Whatever goes wrong after this one may follow from it."""
        return next((each for each in self.breaches if not each.is_harmless), None)

    @property
    def failure(self) -> Finding | None:
        return self.breach.finding if self.breach else None

    def forget(self) -> None:
        self.breaches, self.called = [], set()
        self.has_returned, self.lines = False, 0

    @contextlib.contextmanager
    def watching(self, streamed: Sizes) -> Iterator[None]:
        """`streamed` are the sizes in the iterators that the function is about to be given."""
        self.matcher = None
        self.is_called, self.has_returned, self.lines = False, False, 0
        self._streamed = streamed
        with contextlib.ExitStack() as undo:
            undo.callback(self._fitted.clear)
            trace_user_code(undo, self._on_call)
            yield

    def count_line(self) -> None:
        self.lines += 1
        self._allowance.check_time()

    def _on_call(self, frame: FrameType) -> _Call:
        code = original_code(frame.f_code)
        if code not in self._contracts:
            self._contracts[code] = _contract_of(frame)
        contract = self._contracts[code]
        if contract is None:
            return _Call(self, frame, None, None)
        self.called.add(Location(code.co_filename, code.co_firstlineno))
        matcher = None
        with self.recording_failure(self._caller(frame)):
            matcher = self._check_arguments(contract, frame.f_locals)
        if matcher and code is self._code and self.matcher is None and self.is_called:
            self.begin(matcher)
        return _Call(self, frame, contract, matcher)

    def _check_arguments(self, contract: Contract, arguments: Mapping[str, Any]) -> Matcher:
        """An object that did fit may be halfway through an update when its method is called."""
        try:
            matcher = contract.check_arguments(arguments)
        except ContractError:
            if id(arguments.get("self")) not in self._fitted or _fits_alone(contract, arguments):
                raise
            others = copy.copy(contract)
            others.parameters = {k: v for k, v in contract.parameters.items() if k != "self"}
            return others.check_arguments(arguments)
        values = (arguments.get(name) for name in contract.parameters)
        self._fitted |= {id(value): value for value in values if not is_array(value)}
        return matcher

    def names_in_code(self) -> set[object]:
        """The attributes and keys that the user's functions name, of those that have run."""
        codes = self._contracts
        return {n for code in codes for n in (*code.co_names, *code.co_consts) if type(n) is str}

    def begin(self, matcher: Matcher) -> Matcher:
        self.matcher = matcher
        for name in self._streamed.keys() - matcher.sizes.keys():
            matcher.bind(name, self._streamed[name], "the items of an argument")
        for name in self.built_for.keys() - matcher.sizes.keys():
            matcher.bind(name, self.built_for[name], "the object's settings")
        return matcher

    def on_exit(self, frame: FrameType) -> contextlib.AbstractContextManager[None]:
        location = location_of(frame)
        if original_code(frame.f_code) is self._code:
            self.last_exit, self.has_returned = location, True
        return self.recording_failure(location)

    def _caller(self, frame: FrameType) -> Location:
        caller = frame.f_back
        while caller is not None and caller.f_globals.get("__package__") != __package__:
            if is_user_file(caller.f_code.co_filename):
                return location_of(caller)
            caller = caller.f_back
        return self._definition

    @contextlib.contextmanager
    def recording_failure(self, location: Location) -> Iterator[None]:
        try:
            yield
        except ContractError as error:
            finding = Finding("error", "contract", str(error), *location)
            known = [(each.finding.file, each.finding.line) for each in self.breaches]
            if self.failure is None and location not in known:
                self.breaches.append(Breach(finding, self.lines, self.has_returned))


class _Call:
    """Listens to the events of one call."""

    def __init__(
        self, watcher: Watcher, frame: FrameType, contract: Contract | None, matcher: Matcher | None
    ) -> None:
        self._watcher, self._progress = watcher, Progress(frame)
        self._locals = Locals(matcher, watcher.nodes)
        self._result = _Result(contract, matcher) if contract and matcher else None
        self._raised_at: int | None = None
        self._earlier = len(watcher.breaches)

    def __call__(self, frame: FrameType, event: str, value: object) -> None:
        watcher, code = self._watcher, frame.f_code
        if event == "line":
            watcher.count_line()
        if isinstance(statement := self._progress.ended(frame, event), ast.AnnAssign):
            with watcher.recording_failure(Location(code.co_filename, statement.lineno)):
                self._locals.check(statement, frame)
        if event == "exception":
            self._raised_at = frame.f_lasti
        elif event == "return" and not (value is None and self._raised_at == frame.f_lasti):
            if code.co_name == "__init__" and code.co_argcount:
                with watcher.recording_failure(Location(code.co_filename, frame.f_lineno)):
                    self._locals.check_attributes(frame)
            if self._result is not None:
                with watcher.on_exit(frame):
                    if self._result.check(frame, value):
                        for breach in watcher.breaches[self._earlier :]:
                            breach.is_harmless = True


class _Result:
    def __init__(self, contract: Contract, matcher: Matcher) -> None:
        self._contract, self._matcher = contract, matcher
        stream = stream_in(contract.result)
        self._yields = stream and Watch(contract, stream, "yield", matcher)

    def check(self, frame: FrameType, value: object) -> bool:
        """Whether a result with a spec has been found to fit."""
        code = frame.f_code
        operation = dis.opname[code.co_code[frame.f_lasti]]
        returns = operation.startswith("RETURN_")
        if code.co_flags & inspect.CO_GENERATOR:
            if self._yields and returns:
                self._yields.result(value)
            elif self._yields and operation in ("YIELD_VALUE", "RESUME"):
                self._yields.item(value)
        elif returns and not code.co_flags & inspect.CO_ASYNC_GENERATOR:
            self._contract.check(self._contract.result, value, "return", self._matcher)
            return not self._contract.result_is_plain
        return False


def _fits_alone(contract: Contract, arguments: Mapping[str, Any]) -> bool:
    node = contract.parameters.get("self", ANYTHING)
    try:
        contract.check(node, arguments.get("self"), "self", Matcher())
    except ContractError:
        return False
    return True


def _contract_of(frame: FrameType) -> Contract | None:
    code = original_code(frame.f_code)
    for candidate, owner in _candidates(frame):
        function = layers_of(candidate)[-1]
        if isinstance(function, FunctionType) and original_code(function.__code__) is code:
            try:
                contract = contract_in(function, owner)
            except ShapeSpecError:  # reported where that function is evaluated itself
                return None
            return None if contract.is_empty else contract
    return None


def _candidates(frame: FrameType) -> Iterator[tuple[Any, type | None]]:
    """The objects that may be the running function, each with its class."""
    *owners, name = frame.f_code.co_qualname.split(".")
    if "<locals>" in owners:
        caller = frame.f_back
        while caller is not None and not name.startswith("<"):
            if caller.f_globals is frame.f_globals:
                yield caller.f_locals.get(name), None
            caller = caller.f_back
        return
    names, owner = frame.f_globals, None
    for part in owners:
        owner = names.get(part)
        names = vars(owner) if isinstance(owner, type) else {}  # type: ignore[assignment]
    yield names.get(name), owner
