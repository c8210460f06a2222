"""`eval_shape` for torch. Its kernels need numbers, so named dims are tried at several sizes."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Hashable
from typing import Any

import torch

from shapespec import analyses, integrations
from shapespec.core.dims import Dim, substitute, variables
from shapespec.core.dtypes import to_torch_dtype
from shapespec.core.errors import InconclusiveError, as_ours
from shapespec.core.struct import ShapeDtypeStruct, spec_of
from shapespec.core.trees import format_path, leaves_with_paths, map_leaves, map_with_paths
from shapespec.report.locations import Location, error_location
from shapespec.run.kernel.releases import reaching_into
from shapespec.run.kernel.session import ONE_AT_A_TIME, Session, StopRun, current_session
from shapespec.run.torch import private
from shapespec.run.torch.engine.calls import operand_notes
from shapespec.run.torch.engine.layouts import CPU, contiguous
from shapespec.run.torch.engine.runtime import current
from shapespec.run.torch.engine.tensor import unknown
from shapespec.run.torch.installation import install_run
from shapespec.shapes.branches import on_every_path
from shapespec.shapes.evaluation import note_sampled, note_warning
from shapespec.shapes.torch.holders import closed, opened
from shapespec.shapes.torch.size_fitting import Axis, Point, fit_size, small_points


def eval_at_sampled_sizes(
    fn: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    sizes = [size for _, leaf in leaves_with_paths((args, kwargs)) for size in _sizes_of(leaf)]
    named = {str(dim): dim for size in sizes for dim in variables(size)}
    axes = [Axis(dim, position) for position, dim in enumerate(named.values())]
    session = Session(max_steps=1 << 30)
    is_plain = _is_plain_layers(fn, (args, kwargs))
    with ONE_AT_A_TIME, session.patches:
        analyses.install(session)
        with reaching_into("torch"):
            install_run(session, reads_values=False, cpu_only=is_plain)
        if not is_plain:
            integrations.install(session)
        trials = _Sampler(fn, args, kwargs, session)
        result = _generalise(trials, axes, sizes) if axes else trials.run({})
        findings = list(session.report.findings)  # not those of the degenerate sizes below
        result = _down_to_the_least_sizes(result, trials, axes, sizes)
    for finding in findings:
        note_warning(finding.code, finding.message, Location(finding.file, finding.line))
    if axes:
        reason = "; ".join(["torch's kernels need concrete sizes", *trials.refusals.values()])
        note_sampled([point for point, _ in trials.done], reason)
    return closed(result)


def _is_plain_layers(fn: object, arguments: object) -> bool:
    """Whether only the code of torch's own layers will run, on specs and off the GPU."""
    if not isinstance(fn, torch.nn.Module) or settings() is None:
        return False
    for layer in fn.modules():
        if not type(layer).__module__.startswith("torch.nn.modules."):
            return False
        held = (each for _, each in leaves_with_paths(vars(layer)))
        if any(callable(each) and not isinstance(each, torch.nn.Module) for each in held):
            return False  # such as a hook
    is_specs = all(type(leaf) is ShapeDtypeStruct for _, leaf in leaves_with_paths(arguments))
    return is_specs and not any(weight.is_cuda for weight in fn.parameters())


def settings() -> Hashable | None:
    """Hooks and modes are the user's code, and a dry run has devices of its own."""
    if private.has_global_hooks_or_modes() or current_session() is not None:
        return None
    autocast = [
        (torch.is_autocast_enabled(on), torch.get_autocast_dtype(on)) for on in ("cpu", "cuda")
    ]
    return torch.get_default_dtype(), torch.is_grad_enabled(), *autocast


def abstract_tensor(spec: ShapeDtypeStruct, device: torch.device = CPU) -> torch.Tensor:
    shape: Any = spec.shape
    return unknown(contiguous(shape, to_torch_dtype(spec.dtype), device))


def draw_values() -> None:
    """From here to its end, the running evaluation draws the values that it is asked for."""
    current.run.reads_values = True


class _Sampler:
    def __init__(
        self,
        fn: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        session: Session,
    ) -> None:
        self._fn, self._arguments, self._session = fn, (args, kwargs), session
        self.done: list[tuple[Point, Any]] = []
        self.op_counts: set[int] = set()
        self.refusals: dict[str, str] = {}  # of the sizes that raised, the first for each line
        owner = getattr(fn, "__self__", fn)
        weight = next(owner.parameters(), None) if isinstance(owner, torch.nn.Module) else None
        self._device = weight.device if weight is not None and weight.is_cuda else CPU

    def run(self, point: Point) -> object:
        for earlier, result in self.done:
            if earlier == point:
                return result

        def call() -> object:
            args, kwargs = map_leaves(lambda leaf: self._concrete(leaf, point), self._arguments)
            return spec_of(opened(self._fn(*args, **kwargs)))

        before = self._session.budget.ops
        try:
            result = on_every_path(call, current.run)
        except StopRun as stop:
            raise InconclusiveError(f"the function did not return: {stop}") from None
        except Exception as error:
            if point:
                error.add_note(f"at {_text(point)}; if that can't occur, give the dims bounds")
            if isinstance(error, (RuntimeError, IndexError)) or operand_notes(error) is not None:
                raise _as_ours(error) from None
            raise
        self.op_counts.add(self._session.budget.ops - before)
        if self.done and _outline(result) != _outline(self.done[0][1]):
            raise InconclusiveError(
                f"the result is {self.done[0][1]} at {_text(self.done[0][0])} and {result} at "
                f"{_text(point)}; give the dims bounds, or sizes"
            )
        self.done.append((point, result))
        return result

    def attempt(self, point: Point) -> object:
        """A size that we only picked to see a trend may be beyond what the model is meant for."""
        try:
            return self.run(point)
        except InconclusiveError:
            raise
        except Exception as error:
            problem = str(error).strip().partition("\n")[0]
            place = str(error_location(error))
            self.refusals.setdefault(place, f"it raises at {_text(point)} ({problem})")
            return None

    def _concrete(self, leaf: object, point: Point) -> object:
        if isinstance(leaf, Dim):
            return substitute(leaf, point)
        if not isinstance(leaf, ShapeDtypeStruct):
            return leaf
        shape: Any = tuple(substitute(size, point) for size in leaf.shape)
        spec = ShapeDtypeStruct(shape, leaf.dtype)  # refuses a size that came out negative
        return abstract_tensor(spec, self._device)


def _down_to_the_least_sizes(
    result: object, trials: _Sampler, axes: list[Axis], given: list[int | Dim]
) -> object:
    """Slices are cut short there and `squeeze` drops axes."""
    base = next(small_points(axes))
    deviating = []
    for axis in axes if result is not None else ():
        point = {**base, axis.name: axis.low}
        try:
            found = trials.attempt(point)
        except InconclusiveError as error:
            raise _needing_a_bound(axis) from error
        if found is None:
            continue
        if [substitute(size, point) for size in _all_sizes(result)] != _all_sizes(found):
            deviating.append(axis)
    if not deviating:
        return result
    for axis in deviating:
        axis.sizes = list(dict.fromkeys([axis.low, *axis.sizes]))
    try:
        return _generalise(trials, axes, given)
    except Exception as error:
        raise _needing_a_bound(deviating[0]) from error


def _needing_a_bound(axis: Axis) -> InconclusiveError:
    return InconclusiveError(
        f"the result at {axis.name}={axis.low} is unlike that at larger sizes; if that size "
        f'can\'t occur, add a bound such as Dim("{axis.name}", min={axis.low + axis.step})'
    )


def _generalise(trials: _Sampler, axes: list[Axis], given: list[int | Dim]) -> object:
    points = list(itertools.islice(small_points(axes), len(axes) + 3))
    results = [trials.run(point) for point in points]
    loops_over_a_size = len(trials.op_counts) > 1
    for axis in axes:
        if loops_over_a_size:
            axis.far = max(axis.sizes)
        (trials.attempt if axis.high is None else trials.run)({**points[0], axis.name: axis.far})
    candidates = [*dict.fromkeys(size for size in given if isinstance(size, Dim))]
    candidates += [axis.dim for axis in axes]
    positions = itertools.count()

    def generalise_leaf(path: Any, leaf: object) -> object:
        position = next(positions)

        def fitted(index: int) -> int | Dim:
            def read(result: object) -> Any:
                return _sizes_of(leaves_with_paths(result)[position][1], ints=True)[index]

            def measure(point: Point) -> int | None:
                result = trials.attempt(point)
                return None if result is None else read(result)

            def seen() -> list[tuple[Point, int]]:
                base_first = sorted(trials.done, key=lambda trial: trial[0] != points[0])
                return [(point, read(result)) for point, result in base_first]

            size = fit_size(axes, seen, measure, candidates)
            if size is None:
                samples = ", ".join(f"{value} at {_text(point)}" for point, value in seen()[:4])
                raise InconclusiveError(
                    f"no expression was found for axis {index} of {format_path(path, 'result')}, "
                    f"which is {samples}; give sizes in place of named dims"
                )
            return size

        if isinstance(leaf, ShapeDtypeStruct):
            return ShapeDtypeStruct(map(fitted, range(leaf.ndim)), leaf.dtype)
        return fitted(0) if type(leaf) is int else leaf

    return map_with_paths(generalise_leaf, results[0])


def _as_ours(error: Exception) -> BaseException:
    ours = as_ours(error)
    vars(ours).update(vars(error))
    return ours.with_traceback(error.__traceback__)


def _sizes_of(leaf: object, *, ints: bool = False) -> tuple[int | Dim, ...]:
    if isinstance(leaf, ShapeDtypeStruct):
        return leaf.shape
    return (leaf,) if isinstance(leaf, (Dim, int) if ints else Dim) else ()


def _all_sizes(result: object) -> list[int | Dim]:
    leaves = (leaf for _, leaf in leaves_with_paths(result) if type(leaf) is not bool)
    return [size for leaf in leaves for size in _sizes_of(leaf, ints=True)]


def _outline(result: object) -> list[Any]:
    """What must be the same at every size."""
    return [
        (path, (leaf.dtype, leaf.ndim) if isinstance(leaf, ShapeDtypeStruct) else type(leaf))
        for path, leaf in leaves_with_paths(result)
    ]


def _text(point: Point) -> str:
    return ", ".join(f"{name}={size}" for name, size in point.items())
