"""Which devices the results of a call are on. XLA would decide some of that, so we guess."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
from jax.sharding import AxisType, NamedSharding, PartitionSpec, SingleDeviceSharding

from shapespec.run.jax import private
from shapespec.run.jax.arrays import AbstractArray
from shapespec.run.jax.jaxprs import Jaxpr
from shapespec.run.jax.plans import survey_of


class Placement(NamedTuple):
    sharding: Any
    committed: bool = True
    guessed: bool = False
    split_evenly: bool = False  # nothing hints at the layout, so memory counts the best case


def placement_of(operand: Any) -> Placement | None:
    """None for host data, which goes wherever it is needed."""
    stored = private.key_data(operand) if isinstance(operand, private.KeyArray) else operand
    if type(stored) is not AbstractArray:
        # A real array from before the run may be on devices that the run has set aside.
        real = isinstance(stored, jax.Array) and stored.committed
        ours = real and operand.sharding.device_set <= set(jax.devices())
        return Placement(operand.sharding) if ours else None
    if not stored.committed:
        return None
    return Placement(operand.sharding, True, stored.sharding_is_guessed)


def default_placement() -> Placement:
    return Placement(SingleDeviceSharding(private.default_device()), committed=False)


def result_placements(args: Sequence[Any], params: dict[str, Any]) -> list[Placement]:
    """Also raises where jit refuses the shardings or the devices of its arguments."""
    closed, asked = params["jaxpr"], params["out_shardings"]
    placed = [*map(placement_of, args)]
    inputs = [
        (aval, own if declared is private.UNSPECIFIED else Placement(declared))
        for aval, own, declared in zip(closed.in_avals, placed, params["in_shardings"], strict=True)
    ]
    inputs += [(jax.typeof(const), placement_of(const)) for const in closed.consts]
    shardings = [placement.sharding for _, placement in inputs if placement is not None]
    shardings += [sharding for sharding in asked if sharding is not private.UNSPECIFIED]
    meshes = [params["ctx_mesh"], *(getattr(sharding, "mesh", None) for sharding in shardings)]
    meshes.append(survey_of(closed.jaxpr).mesh)
    mesh = next((m for m in meshes if isinstance(m, jax.sharding.Mesh) and not m.empty), None)
    if mesh is None and not shardings:
        return [default_placement()] * len(asked)
    described = [
        (aval, None, False) if own is None else (aval, own.sharding, not own.guessed)
        for aval, own in zip(closed.in_avals, placed, strict=True)
    ]
    private.check_placement(described, params)
    guesser = _Guesser(closed.jaxpr, mesh, inputs) if mesh is not None else None
    results = []
    for var, sharding in zip(closed.jaxpr.outvars, asked, strict=True):
        if sharding is not private.UNSPECIFIED:
            results.append(Placement(_concrete(sharding, mesh)))
        elif guesser is None:
            results.append(Placement(shardings[0]))
        else:
            results.append(guesser.place(var))
    return results


def _concrete(sharding: Any, mesh: Any) -> Any:
    if mesh is None or private.devices_of(sharding) is not None:
        return sharding
    return NamedSharding(_with_axes_of(sharding.mesh, mesh), sharding.spec)


def _with_axes_of(abstract: Any, mesh: Any) -> Any:
    if abstract.empty or abstract == mesh.abstract_mesh or abstract.size != mesh.size:
        return mesh
    devices = mesh.devices.reshape(abstract.axis_sizes)
    return jax.sharding.Mesh(devices, abstract.axis_names, axis_types=abstract.axis_types)


class _Guesser:
    def __init__(
        self, jaxpr: Jaxpr, mesh: jax.sharding.Mesh, inputs: Sequence[tuple[Any, Placement | None]]
    ) -> None:
        self._jaxpr, self._mesh = jaxpr, mesh
        self._alike: dict[Any, deque[Any]] = defaultdict(deque)
        self._by_rows: dict[int, Any] = {}
        self._all_replicated = True
        for aval, placement in inputs:
            sharding = None if placement is None else placement.sharding
            if isinstance(sharding, NamedSharding) and sharding.mesh == mesh:
                self._alike[aval.shape, aval.dtype].append(sharding)
                self._all_replicated &= sharding.is_fully_replicated
                if aval.shape and len(sharding.spec) and sharding.spec[0] is not None:
                    self._by_rows[aval.shape[0]] = PartitionSpec(sharding.spec[0])
        self._constrained = self._constraints()

    def _constraints(self) -> dict[int, Any]:
        found: dict[int, Any] = {}
        for eqn in self._jaxpr.eqns if survey_of(self._jaxpr).has_layouts else ():
            if eqn.primitive.name == "shard_map":
                found.update(zip(map(id, eqn.outvars), eqn.params["out_specs"], strict=True))
            elif eqn.primitive.name == "sharding_constraint":
                found[id(eqn.outvars[0])] = getattr(eqn.params["sharding"], "spec", None)
        return found

    def place(self, var: Any) -> Placement:
        aval, mesh = var.aval, self._mesh
        typed = aval.sharding
        if AxisType.Explicit in typed.mesh.axis_types:
            return Placement(NamedSharding(_with_axes_of(typed.mesh, mesh), typed.spec))
        alike = self._alike.get((aval.shape, aval.dtype))
        spec = self._constrained.get(id(var))
        if spec is not None and self._fits(spec, aval.shape):
            return Placement(NamedSharding(mesh, spec), guessed=True)
        if alike:  # such as the new value of a parameter
            alike.rotate(-1)
            return Placement(alike[-1], guessed=True)
        spec = self._by_rows.get(aval.shape[0]) if aval.shape else None
        sharding = NamedSharding(mesh, PartitionSpec() if spec is None else spec)
        unhinted = not self._all_replicated or survey_of(self._jaxpr).has_layouts
        return Placement(sharding, guessed=True, split_evenly=spec is None and unhinted)

    def _fits(self, spec: jax.sharding.PartitionSpec, shape: tuple[int, ...]) -> bool:
        try:
            NamedSharding(self._mesh, spec).shard_shape(shape)
        except (ValueError, TypeError):  # a constraint may be uneven, or leave axes open
            return False
        return True
