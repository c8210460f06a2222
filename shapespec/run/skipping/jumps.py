"""Taking the job's loops past the steps in which nothing new happens.

Each loop of the job runs through `Jumps.turns`. A *boundary* is the start of a turn that follows
an optimizer step, and a *cycle* is the stretch between two boundaries. At each boundary the job's
variables are noted. Once the step budget is spent, or a shortened epoch is about to end, a loop
whose last two cycles were alike skips as many as it can: up to the step before the next test that
is to be visited, its own last turn, or its loader's last batch. The ranks agree on each jump.
"""

from __future__ import annotations

import ast
import math
import sys
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from types import CodeType, FrameType
from typing import Any, NamedTuple, TypeVar
from weakref import WeakKeyDictionary, WeakSet

from shapespec.report.locations import is_user_file, user_frames_of
from shapespec.run.job import frames
from shapespec.run.job.first_runs import FirstRuns
from shapespec.run.job.following import Following
from shapespec.run.job.formulas import Formula
from shapespec.run.job.loops import loops_around
from shapespec.run.job.open_files import on_open
from shapespec.run.job.probes import LoopNode, Probes, probes_in
from shapespec.run.kernel.events import Fetch, Step
from shapespec.run.kernel.mailbox import MAX_TOGETHER
from shapespec.run.kernel.session import Session
from shapespec.run.loaders.passes import Pass
from shapespec.run.loaders.records import Records, Shortened
from shapespec.run.skipping import distance, iterators, readers
from shapespec.run.skipping.clock import Clock
from shapespec.run.skipping.conditions import Conditions
from shapespec.run.skipping.doubts import Doubts, Logs
from shapespec.run.skipping.progress import Cycle, History, Loop, carry_forward
from shapespec.run.skipping.repeats import MIN_RUN_OPS, Repeats
from shapespec.run.skipping.state import Path, Slot, State, number_in
from shapespec.run.skipping.votes import Votes
from shapespec.run.values.draws import Draws

T = TypeVar("T")

_MAX_STEPS = 600
_MIN_WORK, _WORK_PER_TRACED = 400_000, 6
# Where a step, or an evaluation between two steps, is costly, there is room for so many.
_FEWEST_STEPS, _FEWEST_EVALUATIONS, _MAX_WORK = 50, 8, 5_000_000
_MAX_VAIN_CYCLES = 12
_WATCHED_STEPS = 32  # before the budget's end; earlier ones would only cost time
_NO_LOOP = "the steps are made in a loop that can't be followed"
_RANKS_APART = "the ranks were not at the same step"
_CLOCK_STEPS = 5  # for the clock's pace to show


class LateCodeBegins(NamedTuple):
    """From here on, code runs that a run without jumps would not reach."""


class StepsSpent(NamedTuple):
    """The traced steps are over, and the run goes on."""


def followed_frames() -> list[FrameType]:
    """The running frames of the user's code and of a library's loop, outermost first."""
    stack = frames.outside_frames()
    return [f for f in stack if is_user_file(f.f_code.co_filename) or probes_in(f.f_code)][::-1]


class Jumps:
    """One run's, as `session.extension(Jumps)`."""

    def __init__(self, session: Session) -> None:
        self.is_on = False
        self.has_begun = False  # whether code has run that a run without jumps would not reach
        as_number = partial(number_in, session.extension(Draws).readers)
        self.votes = Votes(session)
        self.following = Following(session.patches, self)
        self.state = State(as_number)
        self.clock = Clock(session.budget)
        self.roots: WeakSet[Any] = WeakSet()  # objects with counters that no variable leads to
        self._session, self._budget = session, session.budget
        self._records = session.extension(Records)
        self._has_cut = False
        self.doubts = Doubts()
        self._logs = Logs(self.doubts)
        self.conditions = Conditions(as_number)
        self.cuts: list[tuple[int, int]] = []  # of shortened epochs: the step, and how many
        self.is_endless = False  # with nothing new ahead
        self.obstacle: str | None = None  # why there are no more jumps
        self.is_spent = False
        self.planned: float | None = None  # the job's steps, as its loop showed at the budget
        self._running: dict[Loop, None] = {}
        self._histories: dict[object, History] = defaultdict(History)
        self._whole: WeakSet[Pass] = WeakSet()
        self._cut_of: WeakKeyDictionary[Pass, int] = WeakKeyDictionary()  # its place in `cuts`
        self._late_steps = self._wait_until = self._work_at_step = self._longest_stretch = 0
        self._work_limit = math.inf
        self._skips_repeats = self._is_watching = False
        self._first_runs: FirstRuns | None = None
        self.repeats = Repeats(session, self.following, self.conditions, self._slots)
        session.events.on(Step, self._note_step)
        session.events.on(Fetch, self._note_fetch)
        session.events.on(Shortened, lambda event: self.doubts.note_cut(event.cut, self._own_slots))

    @property
    def left_out(self) -> int:
        return sum(count for _, count in self.cuts)

    @property
    def has_no_loop(self) -> bool:
        return self.obstacle == _NO_LOOP

    def loops_around(self, lines: Iterable[tuple[CodeType, int]]) -> list[History]:
        """The training loops that hold some of these lines."""
        spans = {
            (code, loop.lineno)
            for code, line in lines
            for loop in loops_around(code.co_filename, line)
        }
        return [history for key, history in self._histories.items() if key in spans]

    def follow(self, owner: object, *names: str) -> None:
        """For a library that runs the loop: treat these functions of it as the job's own."""
        if self.is_on:
            self.following.functions(vars(owner).get(name) for name in names)

    def allow_moving(self, *classes: type) -> None:
        """For a library that runs the loop: the numbers in these objects are the job's counters."""
        self.state.movable += classes

    def note_first_runs(self) -> None:
        """From now on, keep what each test reads when it first runs."""
        self._first_runs = self._session.provide(FirstRuns())
        self.following.watches_at_once = True

    def halt(self) -> None:
        """No more jumps, and no end to the steps on their account."""
        self.is_on = self.is_spent = False

    def switch_on(self) -> None:
        session = self._session
        self._skips_repeats = not (session.full or self._budget.keeps_evaluations)
        if session.mailbox is not None and len(session.mailbox.ranks) > MAX_TOGETHER:
            self.obstacle = f"late code is reached on up to {MAX_TOGETHER} ranks at a time"
            return
        self.is_on = True
        on_open(session, self._logs.note_open)
        if session.mailbox is not None:
            self.clock.start()  # ranks take turns on the CPU, and must still agree on the time

    # What the probes call.

    def turns(self, source: LoopNode, iterable: Iterable[T]) -> Iterable[T]:
        is_statement = isinstance(source, ast.stmt)
        if threading.get_ident() != self._session.owner[1]:
            return iterable
        if not is_statement and type(iterable) is not range:
            return iterable
        frame, marks = sys._getframe(2), list[object]() if self._skips_repeats else None
        key, own = (frame.f_code, source.lineno), frame if is_statement else None
        return self._turns(Loop(key, source, iter(iterable), own, self._budget.ops, marks))

    def copies(self, source: LoopNode) -> int:
        return self.repeats.left_out.pop(source, 0)

    def operand(self, probes: Probes, test: int, index: int, value: object) -> None:
        if threading.get_ident() == self._session.owner[1]:
            with suppress(Exception):  # an array may have no shape, or no dtype yet
                if self._first_runs is not None:
                    formula = probes.formulas[test]
                    number = self.conditions.read(formula, index, value)
                    is_wanted = self._first_runs.operand(formula, index, number, depth=2)
                    if not self.conditions.is_watching:
                        probes.watched[test] = is_wanted
                        return
                self.conditions.operand(probes, test, index, value)

    def clock_reader(self, function: Callable[[], object]) -> Any:
        return self.clock.reader(function)

    def _turns(self, loop: Loop) -> Iterator[Any]:
        running = self._running
        running[loop] = None
        try:
            while True:
                if loop.has_stepped:
                    self._look(self._at_boundary, loop)
                elif loop.marks is not None and self._budget.ops > MIN_RUN_OPS:
                    self._look(self.repeats.between_turns, loop)
                loop.turn += 1
                yield next(loop.iterator)
        except StopIteration:
            return
        finally:
            del running[loop]
            if loop.boundaries:
                self._histories[loop.key].has_ended = True

    def _look(self, action: Callable[[Loop], None], loop: Loop) -> None:
        """The job's objects may be anything, and failing to read one is no fault of the job's."""
        try:
            action(loop)
        except Exception as error:
            if user_frames_of(error):  # its own iterator has raised
                raise
            loop.marks = None
            obstacle = f"the job's variables could not be followed ({type(error).__name__})"
            self._give_up(obstacle, self._histories[loop.key])

    # What the budget and the loaders ask.

    def is_extra(self) -> bool:
        """Whether the coming step is one that a run without jumps would not make."""
        return self.is_spent or any(each.is_whole for each in self._whole)

    def go_on(self) -> bool:
        """Whether there is reason to go on, now that the budget is spent."""
        loops = self._training_loops()
        if loops and (cycle := self._histories[loops[0].key].cycle):
            left = iterators.turns_left(loops[0].iterator)
            if len(loops) == 1 and left is not None and left < math.inf:
                self.planned = self._budget.position + (left + 1) // cycle[0] * cycle[1]
        if not self.is_on or self.obstacle:
            return False
        if not self._budget.is_whole:
            histories = {loop: self._histories[loop.key] for loop in loops}
            has_more = bool(loops) and distance.has_more(self.conditions, self.clock, histories)
            answers = self.votes.ask("go on", (bool(loops), has_more))
            if not answers or not all(can for can, _ in answers):
                self.obstacle = _NO_LOOP if answers else _RANKS_APART
                return False
            if not any(has_more for _, has_more in answers):
                self.is_endless = True
                return False
        self.is_spent = True
        self._session.events.emit(StepsSpent())
        self._begin()
        return True

    def wants_whole(self, own: Pass) -> bool:
        """Whether a shortened epoch is to go on to its true length."""
        loops = self._training_loops()
        formulas = (test.formula for test in self.conditions.moving())
        tested = {(each.file, each.operands[0].lineno) for each in formulas}  # so foreseen
        can = bool(loops) and self.is_on and not self.obstacle
        wants = can and (
            self.is_spent
            or any(
                self.following.reads(self._histories[loop.key].counters, tested) for loop in loops
            )
            or bool(self.roots)
            or self.conditions.next_visit() < math.inf
        )
        answers = (
            []
            if self.obstacle or not self.is_on
            else self.votes.ask("whole", (can, wants, own.left))
        )
        if answers and all(each[0] for each in answers) and any(each[1] for each in answers):
            if len({each[2] for each in answers}) == 1:
                if self._has_cut:  # the epochs are longer from here on
                    self._has_cut = False
                    self.conditions.forget_rare_tests({x.last[1] for x in loops[:-1] if x.last})
                self._whole.add(own)
                self._begin()
                return True
            self.obstacle = "the ranks' loaders differ in length"
        self._note_cut(own)
        self._has_cut = True
        return False

    def _note_cut(self, own: Pass) -> None:
        self._cut_of[own] = len(self.cuts)
        self.cuts.append((self._budget.position, own.steps_left_out))

    def _begin(self) -> None:
        if self.has_begun and self._work_limit < math.inf:
            return
        work = self._budget.work
        for_steps = min(_FEWEST_STEPS * work / max(self._budget.position, 1), _MAX_WORK)
        self._work_limit = work + max(_MIN_WORK, _WORK_PER_TRACED * work, for_steps)
        if self.clock.readings and not self.clock.is_running:
            self._wait_until = self._late_steps + _CLOCK_STEPS
            self.conditions.visit_again(3)
        self.clock.start()
        self.begin_late_code()

    def begin_late_code(self) -> None:
        if not self.has_begun:
            self.has_begun = True
            self._session.events.emit(LateCodeBegins())

    # The loops.

    def _training_loops(self) -> list[Loop]:
        """Outermost first."""
        return [loop for loop in self._running if loop.has_stepped or loop.boundaries]

    def _note_step(self, _: Step) -> None:
        before, self._work_at_step = self._work_at_step, self._budget.work
        self._longest_stretch = max(self._longest_stretch, self._work_at_step - before)
        stack = set(frames.outside_frames())
        loops = [loop for loop in self._running if loop.frame in stack]
        for reader in list(filter(readers.is_waiting, loops)):
            loops.remove(reader)
            readers.open_count(reader)
            self._histories[reader.key].is_outer = True
        for loop in loops:
            loop.has_stepped = True
            loop.is_outer |= loop is not loops[-1]
            history = self._histories[loop.key]
            history.is_outer = loop.is_outer
        if self.is_on and self.is_extra() and not self._budget.is_whole:
            self._late_steps += 1
            if self._late_steps > 2 * _MAX_STEPS or (self.obstacle and self.is_spent):
                self._session.stop("stopped in late code")

    def _note_fetch(self, fetch: Fetch) -> None:
        if fetch.is_first and not self._budget.is_whole:
            self.doubts.begin_pass(self._own_slots)

    def _own_slots(self) -> dict[Path, Slot]:
        with suppress(Exception):  # the job's objects may be anything
            slots = self.state.slots(frames.user_frames()[::-1], [])
            return {
                path: slot for path, slot in slots.items() if slot.store or slot.kind != "number"
            }
        return {}

    def _slots(self, loop: Loop) -> dict[Path, Slot]:
        others = [*self.roots, *readers.counts(self._running), *iterators.sources(loop.iterator)]
        return self.state.slots(followed_frames(), others)

    def _at_boundary(self, loop: Loop) -> None:
        loop.has_stepped = False
        now, history = self._budget.position, self._histories[loop.key]
        if loop.last is not None and now == loop.last[1]:  # the second of several optimizers
            return
        if loop.last is not None:
            history.cycles.append((loop.turn - loop.last[0], now - loop.last[1]))
        follows, loop.last = loop.last is not None, (loop.turn, now)
        loop.boundaries += 1
        if loop.boundaries == 2 and not any(each.given for each in self._records.running):
            readers.name_unscanned(self._session, loop)
        if self._budget.is_whole:
            self.conditions.now = now
            return
        was_reading = loop.is_reading
        rates = distance.reading_rates(self._records, loop, self.conditions)
        loop.is_reading = bool(rates)
        self._is_watching |= bool(loop.given) or self._budget.max_steps - now <= _WATCHED_STEPS
        if not self.is_on or self.obstacle or not self._is_watching:
            return
        slots = self._slots(loop)
        history.add(now, slots, follows=follows)
        has_news = self.conditions.has_news
        self.conditions.begin_step(now, self.following.probes)
        if self.is_extra():
            # A wrapper that reads ahead has ended the pass, and still holds its last batch.
            needs_pass = was_reading or iterators.reads_loader(loop.iterator)
            is_ready = follows and not has_news and bool(rates or not needs_pass)
            if (
                is_ready
                and loop.waits < distance.MAX_WAITS
                and distance.is_settling(self.conditions, now, history, slots)
            ):
                is_ready, loop.waits = False, loop.waits + 1
            self._jump(loop, slots, rates, is_ready=is_ready)

    def _jump(
        self, loop: Loop, slots: dict[Path, Slot], rates: dict[Pass, int], *, is_ready: bool
    ) -> None:
        history, now = self._histories[loop.key], self._budget.position
        cycle = history.cycle if is_ready else None
        cycles: float = 0
        if cycle is not None and self._late_steps >= self._wait_until:
            for test in history.causes_of_leaps(slots, self.conditions.moving()):
                test.visit_once_more()
            loops = self._training_loops()
            cycles = distance.cycles_to_skip(
                self._session, self.conditions, loops, loop, cycle, rates
            )
        loop.vain_cycles = 0 if cycle else loop.vain_cycles + 1
        answers = self.votes.ask("jump", (cycles, cycle, self._own_obstacle(loop)))
        obstacle = next((each[2] for each in answers if each[2]), None)
        if not answers or obstacle:
            self._give_up(obstacle or _RANKS_APART, history)
            return
        cycles = min(each[0] for each in answers)
        if cycle is None or cycles < distance.MIN_SKIP or any(each[1] != cycle for each in answers):
            return
        if cycles == math.inf:
            if self.is_spent:
                self.planned, self.is_endless = math.inf, True
                self._session.stop("stopped with nothing new ahead")
            self._end_whole_passes(history)
            return
        is_read = not iterators.can_seek(loop.iterator)
        cycles = self._advance(loop, int(cycles), cycle, rates)
        if is_read:  # what the iterator itself counts is right already
            slots = {
                path: slot
                for path, slot in self._slots(loop).items()
                if path in slots and slot.number == slots[path].number
            }
        if not cycles:
            return
        end = now + cycles * cycle[1]
        passed, moving = self.conditions.passed_over(end), self.conditions.moving()
        inner = [h for h in self._histories.values() if h is not history and loop.is_outer]
        carry_forward(history, inner, slots, (now, end), (passed, moving), self.doubts)
        self.doubts.has_jumped = True
        self.doubts.short_lines |= readers.unfollowed(self._running)
        self.doubts.skipped_branches |= bool(passed) or loop.is_outer
        self.doubts.unforeseen |= {test.formula for test in moving if not test.is_steady}
        self.doubts.closing_in |= {test.formula for test in moving if test.is_closing_in()}
        self._logs.note_jump()
        self._budget.skip(end - now)
        loop.turn, loop.waits = loop.turn + cycles * cycle[0], 0
        loop.last = loop.turn, end
        distance.reading_rates(self._records, loop, self.conditions)
        history.add(end, self._slots(loop), follows=False)
        self.conditions.begin_step(end, self.following.probes, was_run=False)

    def _own_obstacle(self, loop: Loop) -> str | None:
        for_evaluations = min(_FEWEST_EVALUATIONS * self._longest_stretch, _MAX_WORK)
        is_used_up = self._budget.work > self._work_limit + for_evaluations
        if self._late_steps > _MAX_STEPS or is_used_up:
            return "late code had used up its share of the run"
        if loop.vain_cycles > _MAX_VAIN_CYCLES:
            return "the loop's turns are too uneven to skip any"
        self.note_surprises()
        if any(map(self._ends_training, self.doubts.left_behind)):
            return "the loop ends by a counter that can't be moved"
        return None

    def _ends_training(self, test: Formula) -> bool:
        """Not where the loops around it make no steps, as in a transform."""
        around = {each.lineno for each in loops_around(test.file, test.operands[0].lineno)}
        stepping = {each.key[1] for each in self._training_loops() if each.file == test.file}
        return test.ends_loop and (not around or not around.isdisjoint(stepping))

    def lengths(self) -> dict[tuple[str, int], float]:
        """The turns of each running loop whose iterator knows them, by its file and line."""
        left = {loop: iterators.turns_left(loop.iterator) for loop in self._running}
        known = ((loop, n) for loop, n in left.items() if n is not None and n < math.inf)
        return {(loop.file, loop.key[1]): loop.turn + n for loop, n in known}

    def note_surprises(self) -> None:
        tests = self.conditions.tests.values()
        self.doubts.left_behind |= {test.formula for test in tests if test.was_surprising}

    def _advance(self, loop: Loop, cycles: int, cycle: Cycle, rates: dict[Pass, int]) -> int:
        """Move the loop's iterator and its loaders, and say by how many cycles that worked."""
        before, turns = {own: own.given for own in rates}, cycle[0]
        if iterators.can_seek(loop.iterator):
            loop.iterator = iterators.seek(loop.iterator, cycles * turns)
        else:
            cycles = self._read_past(loop, cycles, turns, list(rates))
        for own, rate in rates.items():
            if cycles * rate >= (own.length or math.inf):  # whole passes leave it where it was
                continue
            own.skip(before[own] + cycles * rate - own.given)
            self._whole.add(own)
            if (place := self._cut_of.get(own)) is not None:  # made up for after all
                after, count = self.cuts[place]
                self.cuts[place] = after, max(count - cycles * cycle[1], 0)
        return cycles

    def _read_past(self, loop: Loop, cycles: int, turns: int, passes: list[Pass]) -> int:
        position = self._budget.position
        for own in passes:
            own.repeat(True)
        for probes in self.following.probes:  # the iterator's own tests are those of skipped steps
            probes.watched[:] = bytes(len(probes.watched))
        try:
            loop.iterator, done, is_slow = iterators.read_past(loop.iterator, cycles, turns)
        except Exception as error:
            if not passes:  # a real run reads the same items
                raise
            self.obstacle = f"the loop's iterator can't skip batches ({type(error).__name__})"
            self._session.stop("stopped in late code")
        finally:
            for own in passes:
                own.repeat(False)
        is_lost = is_slow or self._budget.position != position
        if is_lost:
            self.obstacle = "the loop's iterator is too slow to read on to its next new step"
        if (
            any(each != (done, False) for each in self.votes.ask("read", (done, is_lost)))
            or is_lost
        ):
            self._session.stop("stopped in late code")
        return done // turns

    def _give_up(self, obstacle: str | None, history: History) -> None:
        self.obstacle = obstacle
        if self.is_spent:
            self._session.stop("stopped in late code")
        self._end_whole_passes(history)

    def _end_whole_passes(self, history: History) -> None:
        for own in list(self._whole):
            self._note_cut(own)
            own.shorten()
        self.doubts.erratic |= history.series.keys()
