"""One trace of one function: what Dynamo is shown, and what comes of it."""

from __future__ import annotations

import os
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import lru_cache, partial
from traceback import FrameSummary
from types import CodeType
from typing import Any, NoReturn

import torch

from shapespec.report.locations import PACKAGE_ROOT, Location, is_user_file, user_location
from shapespec.run.job.probes import Probes, probes_within
from shapespec.run.kernel.events import GraphBreak
from shapespec.run.torch.compiling import private
from shapespec.run.torch.compiling.fusion import GraphCost, footprint
from shapespec.run.torch.compiling.graphs import GraphCalls
from shapespec.run.torch.compiling.installation import run_compiled
from shapespec.run.torch.compiling.regions import CompiledBackward, Regions
from shapespec.run.torch.compiling.twins import HostTwins, move_to_host
from shapespec.run.torch.engine.runtime import current, thread
from shapespec.run.torch.engine.tensor import tensors_in

_OURS = tuple(
    os.path.join(PACKAGE_ROOT, name, "") for name in ("run", "analyses", "integrations", "shapes")
)
_TORCH = os.path.dirname(torch.__file__) + os.sep
_US = re.compile(r"shapespec[./](run|integrations)|Abstract(Tensor|Parameter|Storage)")
_EXPLANATION = re.compile(r"^\s*Explanation: (.+)$", re.MULTILINE)
_WITH_AUTOGRAD = "inductor", "aot_eager"  # the backends that we know to use AOTAutograd
_MAX_REASON = 300
_LONG_GRAPH = 200  # nodes
_SMALL_SHARE = 1 / 32  # of the card, for one tensor; eager has only a few alive at once


def is_ours(code: CodeType) -> bool:
    return code.co_filename.startswith(_OURS)


def mentions_us(text: str) -> bool:
    return _US.search(text.partition("from user code:")[0]) is not None


def reason_in(text: str) -> str:
    """The kind of a break, and the first sentence that explains it."""
    kind = next(iter(text.strip().splitlines()), "")
    if explanation := _EXPLANATION.search(text):
        kind = f"{kind}: {re.split(r'(?<=[a-z`)])[.] (?=[A-Z])', explanation[1])[0].rstrip('. ')}"
    return re.sub(r" at 0x[0-9a-f]+", "", kind)[:_MAX_REASON]


def place_in(stack: Sequence[FrameSummary]) -> Location | None:
    """The innermost line of the user's, or else of a library other than torch."""
    for is_wanted in is_user_file, lambda file: not file.startswith((_TORCH, "<")):
        for frame in reversed(stack):
            if is_wanted(frame.filename):
                return Location(frame.filename, frame.lineno)
    return None


def _can_do_without_autograd(module: torch.fx.GraphModule) -> bool:
    """A long graph for inference is slow to ask about, and only its memory would come of it."""
    session, nodes = current.run.session, module.graph.nodes
    is_planned = session.gpu is not None or session.max_memory is not None
    if is_planned or len(nodes) < _LONG_GRAPH or private.static_key(module) is None:
        return False
    results = list(
        tensors_in([x.meta.get("example_value") for x in nodes if x.op != "placeholder"])
    )
    is_small = all(x.numel() * x.itemsize < session.card.memory * _SMALL_SHARE for x in results)
    return is_small and not any(x.requires_grad for x in results)


class TracedGraph:
    """A graph that Dynamo has handed to its backend."""

    def __init__(self, module: torch.fx.GraphModule, regions: Regions, device: torch.device):
        self.problem: str | None = None  # why AOTAutograd has no answer
        self.is_plain = private.has_only_eager_calls(module)
        self._regions, self._device = regions, device
        self._program = GraphCalls(module) if self.is_plain else None
        self._symbols = private.symbols_of(module)
        self.read_input = private.input_reader(module)
        self._halves: private.Halves | None = None
        self._backward: CompiledBackward | None = None
        self._fixed: GraphCost | None = None
        self._footprint = lru_cache(maxsize=256)(self._measure)

    def partition(self, module: torch.fx.GraphModule, inputs: list[Any], *, fuses: bool) -> None:
        """The ranks share the answers for a graph whose sizes are fixed."""
        move_to_host(module)
        ask = partial(self._ask_autograd, module, inputs, fuses)
        key, mailbox = private.static_key(module, fuses), current.run.session.mailbox
        answers = mailbox.once_for_all(key, ask) if key and mailbox else ask()
        self.problem, self._backward, self._fixed = answers

    def _ask_autograd(
        self, module: torch.fx.GraphModule, inputs: list[Any], fuses: bool
    ) -> tuple[str | None, CompiledBackward | None, GraphCost | None]:
        try:
            halves = private.partitioned(module, inputs, for_inductor=fuses)
        except Exception as error:
            if private.is_for_dynamo(error):
                raise
            if (refusal := private.as_refusal(error)) is not None:
                raise refusal from None
            return f"{type(error).__name__}: {reason_in(str(error))}", None, None
        self._halves = halves if fuses else None
        backward = CompiledBackward(*halves[2:]) if halves.backward is not None else None
        fixed = self._measure(())
        self._halves = self._halves if self._symbols else None
        return None, backward, fixed

    def drop_program(self) -> None:
        self._program = None

    def _measure(self, sizes: tuple[int, ...]) -> GraphCost | None:
        if self._halves is None or len(sizes) < len(self._symbols):
            return None
        values = dict(zip(self._symbols.values(), sizes, strict=True))
        try:
            return footprint(*self._halves[:2], private.evaluator(values))
        except TypeError:  # a size depends on values
            return None

    def run(self, call: Callable[[], object], input_at: Callable[[int], Any]) -> object:
        measured, saved = self._fixed, []
        with private.unobserved(), suppress(Exception):  # some are only made by Dynamo's code
            if self._symbols:
                measured = self._footprint(tuple(int(input_at(n)) for n in self._symbols))
            saved = list(map(input_at, self._backward.saved_inputs if self._backward else ()))
        return self._regions.run(call, self._device, measured, self._backward, saved)

    def __call__(self, *inputs: Any) -> object:
        assert self._program is not None
        outer, thread.is_in_graph = thread.is_in_graph, True
        try:
            return self.run(partial(run_compiled, self._program, inputs, {}), inputs.__getitem__)
        finally:
            thread.is_in_graph = outer


class Trace:
    def __init__(self, code: CodeType, regions: Regions) -> None:
        self.code, self.name = code, private.name_of(code)
        self.twins = HostTwins()
        self.graph: TracedGraph | None = None
        self.is_whole = True
        self.obstacle: str | None = None  # of our own making
        self.failed_guard: str | None = None
        self.passed_limit: int | None = None
        self.bypassing: set[object] = set()  # the functions that we wrap, and their code
        self.bypasses_us = False  # whether Dynamo's code would do without one of our wrappers
        self._regions = regions
        self._breaks: dict[bool, GraphBreak] = {}  # by whether Dynamo has given in to it
        self._lines: dict[str, set[int]] = defaultdict(set)
        self._probes: set[Probes] = set()

    def start_over(self) -> None:
        """Once Dynamo knows where the graph breaks, it traces again up to there."""
        self.bypasses_us = False

    def note_call(self, called: object) -> None:
        self.bypasses_us |= called in self.bypassing

    def forget_tensors(self) -> None:
        self.twins = HostTwins()

    def give_up(self, obstacle: str) -> NoReturn:
        self.obstacle = self.obstacle or obstacle
        raise RuntimeError(obstacle)

    def without_probes(self, code: CodeType) -> CodeType:
        if (probes := probes_within(code)) is None:
            return code
        self._probes.add(probes)
        return probes.plain_code(code)

    def note_line(self, code: CodeType, line: int) -> None:
        if is_ours(code) and code.co_filename != private.STAND_INS:
            self.give_up("it calls a function that shapespec stands in for")
        self.note_call(code)
        self._lines[code.co_filename].add(line)

    def note_break(self, text: str, stack: Sequence[FrameSummary], *, is_final: bool) -> None:
        if is_final and mentions_us(text):
            self.obstacle = self.obstacle or "it uses an object that shapespec stands in for"
        if not self._breaks.get(True):
            self._breaks[is_final] = GraphBreak(place_in(stack) or user_location(), reason_in(text))

    def graph_break(self) -> GraphBreak | None:
        return self._breaks.get(True) or (None if self.is_whole else self._breaks.get(False))

    def backend(self, module: torch.fx.GraphModule, inputs: list[Any], name: str) -> object:
        self.graph = graph = TracedGraph(module, self._regions, self.twins.device)
        if name in _WITH_AUTOGRAD and not _can_do_without_autograd(module):
            graph.partition(module, inputs, fuses=name == "inductor")
        return graph

    def can_run_graph(self) -> bool:
        shows_lines = any(probes.arrays is not None for probes in self._probes)
        return not (shows_lines or self.bypasses_us) and (self.graph is None or self.graph.is_plain)

    def mark_blocks(self) -> None:
        """Dynamo's code has no probes to say that these lines run."""
        for probes in self._probes:
            lines = self._lines[probes.file]
            for number, block in enumerate(probes.blocks):
                first = block.statements[0]
                if not lines.isdisjoint(range(first.lineno, (first.end_lineno or 0) + 1)):
                    probes.ran[number] = 1
