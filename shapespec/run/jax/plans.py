"""Which few equations of a jaxpr are worth evaluating, worked out once for each jaxpr."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

from jax.sharding import Mesh

from shapespec.run.jax import private
from shapespec.run.jax.health import tests_health
from shapespec.run.jax.jaxprs import Equation, Jaxpr
from shapespec.run.jax.kernels import IDENTITIES, has_kernel
from shapespec.run.jax.lookups import index_operands
from shapespec.run.jax.values import may_be_known

_COMPARING = frozenset({"sub", "mul", "eq", "ne"})
UPDATE_SCOPE = "shapespec_optimizer_update"
# Primitives that run a jaxpr once on their operands, and the parameter that holds it.
CALLS = {
    "jit": "jaxpr",
    "remat2": "jaxpr",
    "closed_call": "call_jaxpr",
    "core_call": "call_jaxpr",
    "custom_jvp_call": "call_jaxpr",
    "custom_vjp_call": "call_jaxpr",
}
NESTING = frozenset({*CALLS, "scan", "while", "cond", "shard_map"})
_CALLBACKS = frozenset({"debug_callback", "debug_print", "io_callback", "pure_callback"})
COLLECTIVES = frozenset(
    {"psum", "psum2", "psum_invariant", "pmax", "pmin", "reduce_scatter", "ppermute", "all_to_all"}
    | {"all_gather", "all_gather_invariant"}
)
_COPYING = IDENTITIES | {"broadcast_in_dim", "concatenate", "stack", "tile", "reshape", "jit"}
_MASKING = frozenset({"select_n", "mul", "and", "gather", "dynamic_slice"})
_MAX_PLANS = 16  # for one jaxpr

Flags = tuple[bool, ...]


@dataclass
class Survey:
    """What a jaxpr holds, with all that is nested in it."""

    equations: int = 0
    elements: int = 0  # of its own results
    has_checks: bool = False
    has_gradient: bool = False
    has_update: bool = False
    has_callback: bool = False
    has_layouts: bool = False
    has_picks: bool = False
    has_draws: bool = False
    has_collectives: bool = False
    has_products: bool = False
    has_long_count: bool = False  # past what bfloat16 holds
    only_copies: bool = True
    producers: dict[Any, tuple[Any, int]] = field(default_factory=dict)  # see `records`
    mesh: Any = None  # a concrete one that it names
    checked: set[int] = field(default_factory=set)  # ids of its own equations
    plans: dict[tuple[Flags, Flags, bool], list[tuple[Any, Flags]]] = field(default_factory=dict)


_surveys: WeakKeyDictionary[Any, Survey] = WeakKeyDictionary()


def makes_pairs(eqn: Equation) -> bool:
    """Whether a row meets a column, as after `[B]` has met `[B, 1]`."""
    if eqn.primitive.name not in _COMPARING:
        return False
    left, right = (var.aval.shape for var in eqn.invars)
    return bool(len(left) == 2 and left == right[::-1] and min(left) == 1 and max(left) > 1)


def survey_of(jaxpr: Any) -> Survey:
    survey = _surveys.get(jaxpr)
    if survey is None:
        elements = sum(math.prod(getattr(var.aval, "shape", ())) for var in jaxpr.outvars)
        survey = _surveys[jaxpr] = Survey(len(jaxpr.eqns), elements)
        for eqn in jaxpr.eqns:
            _add(survey, eqn)
    return survey


def _add(survey: Survey, eqn: Equation) -> None:
    scopes, name = eqn.source_info.name_stack.stack, eqn.primitive.name
    backward = private.is_backward(scopes)  # which repeats the indices of the forward pass
    checks = bool(index_operands(eqn)) or makes_pairs(eqn)
    survey.has_gradient |= backward
    survey.has_update |= any(scope.name == UPDATE_SCOPE for scope in scopes)
    survey.has_callback |= name in _CALLBACKS
    survey.has_picks |= name in ("argmax", "argmin", "top_k")
    survey.has_draws |= name == "random_bits"
    survey.has_collectives |= name in COLLECTIVES
    survey.has_products |= name in ("dot_general", "conv_general_dilated")
    survey.has_long_count |= name == "iota" and max(eqn.params["shape"]) > 256
    survey.only_copies &= name in _COPYING or name == "convert_element_type"
    if name in NESTING:
        for inner in map(survey_of, private.jaxprs_in(eqn.params)):
            survey.equations += inner.equations
            survey.has_gradient |= inner.has_gradient
            survey.has_update |= inner.has_update
            survey.has_callback |= inner.has_callback
            survey.has_picks |= inner.has_picks
            survey.has_draws |= inner.has_draws
            survey.has_collectives |= inner.has_collectives
            survey.has_products |= inner.has_products
            survey.has_long_count |= inner.has_long_count
            survey.only_copies &= inner.only_copies
            survey.has_layouts |= inner.has_layouts
            survey.mesh = survey.mesh or inner.mesh
            checks |= inner.has_checks
    if name in ("shard_map", "sharding_constraint") and survey.mesh is None:
        survey.has_layouts = True
        mesh = eqn.params.get("mesh") or getattr(eqn.params["sharding"], "mesh", None)
        survey.mesh = mesh if isinstance(mesh, Mesh) else None
    if checks and not backward:
        survey.has_checks = True
        survey.checked.add(id(eqn))


def plan(jaxpr: Any, given: Flags, wanted: Flags, thorough: bool) -> Sequence[tuple[Any, Flags]]:
    """The equations to run, each with which of its results are wanted.

    `given` says of each constant and argument whether anything is known of it. A `thorough`
    plan visits every equation, to follow affected elements, and computes the masks that they meet.
    """
    survey = survey_of(jaxpr)
    key = given, wanted, thorough
    if key not in survey.plans:
        if len(survey.plans) >= _MAX_PLANS:
            survey.plans.clear()
        survey.plans[key] = _needed(jaxpr, _knowable(jaxpr, given), wanted, thorough)
    return survey.plans[key]


def _knowable(jaxpr: Jaxpr, given: Flags) -> set[Any]:
    inputs = zip((*jaxpr.constvars, *jaxpr.invars), given, strict=True)
    knowable = {var for var, known in inputs if known}
    for eqn in jaxpr.eqns:
        name = eqn.primitive.name
        if name not in NESTING and name not in IDENTITIES and name != "axis_index":
            known = (type(var) is private.Literal or var in knowable for var in eqn.invars)
            if not (has_kernel(eqn) and all(known)) and not tests_health(eqn):
                continue
        knowable.update(var for var in eqn.outvars if may_be_known(var.aval))
    return knowable


def _needed(
    jaxpr: Jaxpr, knowable: set[Any], wanted: Flags, thorough: bool
) -> list[tuple[Any, Flags]]:
    def among(variables: Any) -> set[Any]:
        return {var for var in variables if type(var) is not private.Literal and var in knowable}

    needed = among(var for var, want in zip(jaxpr.outvars, wanted, strict=True) if want)
    steps, checked = [], survey_of(jaxpr).checked
    for eqn in reversed(jaxpr.eqns):
        results = tuple([var in needed for var in eqn.outvars])
        if thorough or any(results) or id(eqn) in checked:
            name = eqn.primitive.name
            whole = any(results) or name in NESTING or (thorough and name in _MASKING)
            needed |= among(eqn.invars if whole else index_operands(eqn))
            steps.append((eqn, results))
    return steps[::-1]
