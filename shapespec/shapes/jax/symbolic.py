"""`eval_shape` through `jax.eval_shape`, with our dims as JAX's symbolic sizes."""

from __future__ import annotations

import re
import sys
from collections.abc import Callable, Iterable
from typing import Any

import jax

from shapespec import integrations
from shapespec.core.dims import Dim, decide_equal, parse_dim, substitute, undecided, variables
from shapespec.core.dims.expressions import ON_SIZES, evaluator
from shapespec.core.dims.parser import parse
from shapespec.core.errors import InconclusiveError, ShapeSpecError
from shapespec.core.struct import ShapeDtypeStruct, jax_attributes, spec_of
from shapespec.core.trees import format_path, is_array, leaves_with_paths, map_leaves
from shapespec.report.locations import is_user_file
from shapespec.run.jax import private
from shapespec.run.kernel.patches import Patches
from shapespec.shapes.evaluation import current_evaluation, note_warning
from shapespec.shapes.jax.builtins import replacement_for
from shapespec.shapes.namespaces import substituted

_OPERATIONS = {**ON_SIZES, "min": jax.core.min_dim, "max": jax.core.max_dim}
_COMPARISON = re.compile(r"comparison '([^']+)' ([<>]=?) '([^']+)' is inconclusive")


class _Symbols:
    """JAX's variables are at least 1 and have no divisibility, so a dim is `step*v + shift`."""

    def __init__(self, named: Iterable[Dim]) -> None:
        self._ours: dict[str, int | Dim] = {}
        forms, constraints = {}, []
        for dim in named:
            step, (low, high) = dim.multiple_of, dim.bounds
            shift = -step if low == 0 else 0
            word = str(dim) if str(dim).isidentifier() else f"dim_{len(self._ours)}"
            name = f"{word}{f'_over_{step}' if step > 1 else ''}{'_plus_1' if shift else ''}"
            forms[str(dim)] = name, step, shift
            self._ours[name] = (dim - shift) // step
            if low > step:
                constraints.append(f"{name} >= {low // step}")
            if high is not None:
                constraints.append(f"{name} <= {(high - shift) // step}")
        scope = jax.export.SymbolicScope(tuple(constraints))
        self._theirs = {
            text: step * jax.export.symbolic_shape(name, scope=scope)[0] + shift
            for text, (name, step, shift) in forms.items()
        }

    def to_jax(self, size: int | Dim) -> Any:
        if not isinstance(size, Dim):
            return size
        tree = parse(str(size))
        if any(node.op == "**" for node in tree.walk()):
            raise InconclusiveError(f"JAX has no size such as {size}; give the exponent a value")
        return evaluator(tree, _OPERATIONS, int)(self._theirs)

    def from_jax(self, size: object) -> int | Dim:
        return substitute(parse_dim(str(size)), self._ours)


def evaluate(fn: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    arguments = map_leaves(_ours, (args, kwargs))
    leaves = [leaf for _, leaf in leaves_with_paths(arguments)]
    sizes = [size for x in leaves for size in (x.shape if _is_spec(x) else (x,))]
    named = {str(v): v for size in sizes if isinstance(size, Dim) for v in variables(size)}
    _warn_of_narrowing(*arguments)
    if not named:
        return _trace(fn, arguments, lambda size: size, int)
    symbols = _Symbols(named.values())
    try:
        with Patches() as patches, substituted(fn, replacement_for):
            private.hook(patches, "dim_equal", _deciding_equality(symbols))
            return _trace(fn, arguments, symbols.to_jax, symbols.from_jax)
    except ShapeSpecError:
        raise
    except Exception as error:
        failure = error
    # An error is the code's only if real sizes raise it too. Distinct sizes show false equalities.
    sample = {
        name: _sample(dim, 24 * (n + 2) + n + 1) for n, (name, dim) in enumerate(named.items())
    }
    if not isinstance(failure, private.InconclusiveSize):
        try:
            _trace(fn, arguments, lambda size: substitute(size, sample), int)
        except Exception as error:
            same = type(error) is type(failure) and str(error)[:16] == str(failure)[:16]
            raise (failure if same else error) from None
    raise _inconclusive(failure, symbols) from failure


def _is_spec(leaf: object) -> bool:
    return isinstance(leaf, ShapeDtypeStruct)


def _ours(leaf: object) -> object:
    return spec_of(leaf) if isinstance(leaf, jax.ShapeDtypeStruct) else leaf


def _sample(dim: Dim, wish: int) -> int:
    step, (low, high) = dim.multiple_of, dim.bounds
    size = max(low, wish * step)
    return size if high is None else min(size, high // step * step)


def _trace(
    fn: Callable[..., Any],
    arguments: Any,
    to_jax: Callable[[Any], Any],
    from_jax: Callable[[Any], Any],
) -> object:
    def struct(spec: ShapeDtypeStruct) -> Any:
        dtype = jax.dtypes.canonicalize_dtype(spec.dtype, allow_extended_dtype=True)
        return jax.ShapeDtypeStruct(tuple(map(to_jax, spec.shape)), dtype, **jax_attributes(spec))

    def spec(leaf: Any) -> Any:
        if isinstance(leaf, private.SymbolicSize):
            return from_jax(leaf)
        if not is_array(leaf) or _is_spec(leaf):
            return leaf
        own = jax_attributes(leaf)
        if isinstance(leaf, jax.core.Tracer):  # its type has a sharding only under explicit axes
            aval = jax.typeof(leaf)
            is_explicit = jax.sharding.AxisType.Explicit in aval.sharding.mesh.axis_types
            own = {"weak_type": aval.weak_type, "sharding": aval.sharding if is_explicit else None}
        return ShapeDtypeStruct(map(from_jax, leaf.shape), leaf.dtype, **own)

    specs = {id(leaf): leaf for _, leaf in leaves_with_paths(arguments) if _is_spec(leaf)}
    results = []

    def traced(*tracers: object) -> None:
        abstract = dict(zip(specs, tracers, strict=True))

        def argument(leaf: object) -> Any:
            return to_jax(leaf) if isinstance(leaf, Dim) else abstract.get(id(leaf), leaf)

        args, kwargs = map_leaves(argument, arguments)
        function, *args = map(_inside_the_trace, (fn, *args))
        kwargs = {name: _inside_the_trace(value) for name, value in kwargs.items()}
        results.append(map_leaves(spec, function(*args, **kwargs)))

    evaluation = current_evaluation()
    if evaluation is not None:
        evaluation.make_abstract = lambda wanted: jax.numpy.zeros_like(struct(wanted))
    jax.eval_shape(traced, *map(struct, specs.values()))
    return results[0]


def _inside_the_trace(fn: Callable[..., object]) -> Any:
    """Some modules may change their state only in the trace that made them, and need a copy."""
    owner = getattr(fn, "__self__", fn)
    copy = integrations.first_answer("copy_for_tracing", owner)
    if copy is None:
        return fn
    return copy if owner is fn else getattr(copy, fn.__name__)


def _deciding_equality(symbols: _Symbols) -> Callable[..., Any]:
    """JAX answers False to `T == 8`. In the user's code, that would pick a branch for all sizes."""

    def equal(original: Callable[..., object], size: object, other: object) -> object:
        answer = original(size, other)
        comparable = isinstance(other, (int, private.SymbolicSize))
        if answer is not False or not comparable or not _user_is_comparing():
            return answer
        left, right = (
            symbols.from_jax(size),
            symbols.from_jax(int(other) if type(other) is bool else other),
        )
        decided = decide_equal(left, right)
        if decided is None:
            undecided(f"{left} == {right}", left - right - 1, right - left - 1)
        return decided

    return equal


def _user_is_comparing() -> bool:
    frame = sys._getframe(3)  # past `equal` and the wrapper that calls it
    if frame.f_code.co_name == "__ne__" and frame.f_back is not None:
        frame = frame.f_back
    return is_user_file(frame.f_code.co_filename)


def _inconclusive(error: Exception, symbols: _Symbols) -> InconclusiveError:
    text = str(error).strip().partition("\n")[0]
    comparison = _COMPARISON.search(text)
    if comparison is not None:
        left, right = symbols.from_jax(comparison[1]), symbols.from_jax(comparison[3])
        try:
            bool(left >= right if comparison[2] in (">=", "<") else left > right)
        except InconclusiveError as with_a_bound:
            return with_a_bound
    return InconclusiveError(
        f"JAX can't follow this for every size ({text}); "
        "add a bound (min=, max=, multiple_of=), or give that axis a fixed size"
    )


def _warn_of_narrowing(args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    for root, tree in (("args", args), ("kwargs", kwargs)):
        for path, leaf in leaves_with_paths(tree):
            if _is_spec(leaf):
                narrow = jax.dtypes.canonicalize_dtype(leaf.dtype, allow_extended_dtype=True)
                if narrow != leaf.dtype:
                    note_warning(
                        "narrowed-dtype",
                        f"{format_path(path, root)} is {leaf}, which JAX narrows to {narrow}; "
                        "convert it yourself, or set jax_enable_x64",
                    )
