"""Standing in for XLA during a dry run.

JAX traces and checks everything as usual. Eager operations, too, end up as calls of a jaxpr, and
that is the one place where we step in: the results are abstract arrays of the jaxpr's types.
"""

from __future__ import annotations

import gc
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NoReturn

import jax

from shapespec.core.errors import UnsupportedError
from shapespec.report.locations import is_user_file
from shapespec.run.jax import devices, diagnoses, private, saving, steps, threefry
from shapespec.run.jax.ahead_of_time import Uncompiled
from shapespec.run.jax.arrays import AbstractArray
from shapespec.run.jax.axes import Gradients
from shapespec.run.jax.calls import JitCalls
from shapespec.run.jax.drawing import PickedIndices
from shapespec.run.jax.footprint import Footprints
from shapespec.run.jax.intake import Intake
from shapespec.run.jax.interpreter import Interpreter, Values
from shapespec.run.jax.jaxprs import Aval
from shapespec.run.jax.keys import Keys
from shapespec.run.jax.lineage import StepLineage, assign_roles
from shapespec.run.jax.losses import Losses
from shapespec.run.jax.memory import ShardedMemory
from shapespec.run.jax.patterns import Patterns
from shapespec.run.jax.pending import PendingFindings
from shapespec.run.jax.placement import Placement, result_placements
from shapespec.run.jax.plans import survey_of
from shapespec.run.jax.records import Frame
from shapespec.run.jax.sites import with_chosen_mode
from shapespec.run.jax.transfers import Transfers
from shapespec.run.jax.values import Data, Value, data_of, is_key, is_whole
from shapespec.run.kernel.events import Allocation, Batch, Finish, Work
from shapespec.run.kernel.session import Session
from shapespec.run.values.draws import Draws


class Runtime:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._intake, self._memory = Intake(session), ShardedMemory(session.events)
        self._findings, self._calls = PendingFindings(), JitCalls(session.events)
        self._picked, self._keys = PickedIndices(session), Keys(session)
        self._lineage, self._footprints = StepLineage(session), Footprints()
        self._gradients = Gradients(session, self._intake.value_of)

    def install(self) -> None:
        session, patches = self._session, self._session.patches
        session.extension(Draws).readers.append(_exact_values)
        started_before = private.running_device_count() > 0
        private.use_separate_caches(patches)
        private.keep_settings(patches)
        devices.install(session)
        jax.config.update("jax_traceback_filtering", "off")  # who raised an error decides its code
        private.hook(patches, "call", self._call)
        private.hook(patches, "execute", self._execute)
        private.hook(patches, "compile", self._refuse_to_compile)
        private.hook(patches, "lower", lambda _, traced, **__: Uncompiled(session, traced))
        private.hook(patches, "get_item", _get_item)
        private.hook(patches, "get_item", self._reshape)
        private.hook(patches, "reshape", self._reshape)
        patches.wrap(jax.numpy, "expand_dims", self._reshape)
        private.hook(patches, "take", partial(_indexing, 4))
        private.hook(patches, "set_item", partial(_indexing, 6))
        patches.wrap(jax.numpy, "take_along_axis", partial(_indexing, 3))
        Transfers(self._intake, self._memory, self.make_array).install(patches)
        steps.install(session)
        session.extension(Losses).watch_functions_of(jax.nn)
        saving.install(session)
        session.events.on(Batch, lambda event: self._intake.tag_batch(*event[:2]))
        session.explain_with(partial(diagnoses.explain, session, started_before))
        session.events.at(Finish, partial(self._findings.report, session))

    def make_array(self, aval: Aval, placement: Placement, value: Value | None) -> Any:
        if is_key(aval.dtype):
            keys = data_of(value)
            words = self.make_array(
                private.physical_aval(aval),
                placement._replace(sharding=private.key_data_sharding(aval, placement.sharding)),
                None if keys is None else Value(threefry.unpack(keys)),
            )
            return private.keys_around(words, aval.dtype)
        array = AbstractArray(aval, placement.sharding, value, placement.committed)
        array.sharding_is_guessed = placement.guessed
        self._memory.add(array, placement.split_evenly)
        return array

    def _call(
        self,
        run: Callable[..., Any],
        call: Callable[..., Any],
        flat: Any,
        function: Callable[..., Any],
        args: object,
        kwargs: object,
    ) -> object:
        self._calls.before(call, flat)
        # Each result is several objects that last one step. Collections meanwhile would age them.
        collects = gc.isenabled()
        gc.disable()
        try:
            result = run(call, flat, function, args, kwargs)
        finally:
            if collects:
                gc.enable()
        self._calls.after(call, function, args, kwargs)
        return result

    def _reshape(
        self, original: Callable[..., object], /, *args: object, **kwargs: object
    ) -> object:
        return self._calls.note_reshape(args[0] if args else None, original(*args, **kwargs))

    def _execute(self, _: Any, /, *args: Any, **params: Any) -> tuple[Any, ...]:
        closed = params["jaxpr"]
        survey = survey_of(closed.jaxpr)
        steps.note_call(self._session, survey)
        if survey.has_callback:
            self._session.assume("callbacks such as jax.debug.print were not run")
        names = _argument_names(closed.jaxpr)
        values = [*map(self._intake.value_of, args, names)]
        placements = result_placements(args, params)
        session, value_of, made_of = self._session, self._intake.value_of, self._intake.made_of
        known = Interpreter(session, self._findings, self._calls.pending, value_of).call(
            params, values
        )
        self._gradients.note_call(closed, values)
        if placements:
            self._measure(params, args, placements[0].sharding)
        frame = Frame.of_call(closed, [*map(made_of, args, values)], made_of)  # before donation
        if any(params["donated_invars"]):
            _donate(args, params["donated_invars"], closed.out_avals)
        results = [
            self.make_array(aval, placement, value)
            if isinstance(aval, jax.core.ShapedArray)
            else self._unsupported(f"a result of type {aval}")
            for aval, placement, value in zip(closed.out_avals, placements, known, strict=True)
        ]
        self._memory.settle()
        self._record(closed, frame, values, results)
        self._keys.note_call(closed, args, values, results, is_in_gradient=steps.is_eager())
        self._lineage.note_call(closed, args, results)
        session.extension(Patterns).tell_of_narrowing(closed)
        return results, None, None, []

    def _measure(self, params: dict[str, Any], args: Sequence[object], sharding: Any) -> None:
        events = self._session.events
        if events.wants(Allocation) or events.wants(Work):
            footprint = self._footprints.of(params, args, sharding.num_devices)
            assign_roles(params["jaxpr"], args)
            if footprint.buffers:
                self._memory.hold_briefly(footprint.buffers, sharding)
            for event in footprint.events:
                events.emit(event)

    def _record(self, closed: Any, frame: Frame, values: Values, results: Sequence[object]) -> None:
        survey = survey_of(closed.jaxpr)
        for var, array in zip(closed.jaxpr.outvars, results, strict=True):
            # A truth that every healthy run has, such as "no NaN", is not replayed.
            if type(array) is AbstractArray and data_of(array.known) is None:
                array.made = (
                    (frame, var) if array.known is None or array.known.likely is None else None
                )
        takes_unknown_ids = (
            value is None and is_whole(aval.dtype)
            for value, aval in zip(values, closed.in_avals, strict=True)
        )
        if survey.has_checks and (survey.has_picks or any(takes_unknown_ids)):
            self._picked.check(frame)

    def _refuse_to_compile(self, *args: object, **kwargs: object) -> NoReturn:
        self._unsupported("a call that goes straight to XLA's compiler")

    def _unsupported(self, what: str) -> NoReturn:
        self._session.give_up(UnsupportedError(f"a dry run can't follow {what}"))


def _exact_values(value: object) -> Data | None:
    return data_of(value.known) if type(value) is AbstractArray else None


def _argument_names(jaxpr: Any) -> Sequence[str | None]:
    """Only those of the user's functions mean anything to them."""
    info, count = jaxpr.debug_info, len(jaxpr.invars)
    names: Sequence[str] = info.safe_arg_names(count)
    return names if is_user_file(info.func_filename or "<") else [None] * count


def _get_item(
    original: Callable[..., Any], array: object, index: object, **options: object
) -> object:
    return _indexing(None, original, array, index, **options)


def _indexing(
    mode_at: int | None, original: Callable[..., Any], /, *args: object, **kwargs: object
) -> object:
    mode = kwargs.get("mode", args[mode_at] if mode_at and len(args) > mode_at else None)
    promised = mode is None or "promise" in str(mode).lower()
    if promised and kwargs.get("fill_value") is None:
        return original(*args, **kwargs)
    return with_chosen_mode(original, *args, **kwargs)


def _donate(args: Sequence[Any], donated: Sequence[bool], out_avals: Sequence[Any]) -> None:
    """XLA takes a donated buffer only for a result of the same size."""
    room = Counter((aval.shape, aval.dtype) for aval in out_avals)
    for arg, gives in zip(args, donated, strict=True):
        stored = private.key_data(arg) if isinstance(arg, private.KeyArray) else arg
        if gives and type(stored) is AbstractArray and room[arg.shape, arg.dtype]:
            if stored.is_deleted():
                raise jax.errors.JaxRuntimeError(
                    "INVALID_ARGUMENT: Attempt to donate the same buffer twice in Execute(): "
                    f"the array {stored.aval.str_short()} occurs twice in the donated arguments"
                )
            room[arg.shape, arg.dtype] -= 1
            stored.delete()
