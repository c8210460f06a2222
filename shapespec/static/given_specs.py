"""Specs that the settings give to parameters whose annotations have none."""

from __future__ import annotations

import copy
import inspect
from typing import Annotated, Any

from shapespec.contracts.hints import annotation_node
from shapespec.contracts.scopes import Scope
from shapespec.contracts.signature import Contract
from shapespec.contracts.spec import Spec
from shapespec.core.errors import ShapeSpecError
from shapespec.static.arguments import resolved
from shapespec.static.given import Entry, members_of, record_class


def take_specs(contract: Contract, given: dict[str, Any]) -> Contract:
    """A contract that has each `{ spec = "..." }` of `given`, which loses these entries."""
    scope = Scope(contract.function.__globals__, {}, [])
    for name, parameter in contract.signature.parameters.items():
        if not isinstance(entry := given.get(name), Entry) or entry.table.keys() != {"spec"}:
            continue
        if record_class(hint := resolved(parameter.annotation, scope)):
            continue  # it has a field of that name
        del given[name]
        if name in contract.plain:
            try:
                spec = Spec(str(entry.table["spec"]))
            except ShapeSpecError as error:
                raise entry.error(f"has a wrong spec: {error}") from None
            cls = Any if hint is inspect.Parameter.empty else members_of(hint)[0]
            contract = copy.copy(contract)
            contract.parameters = contract.parameters | {
                name: annotation_node(Annotated[cls, spec], scope)
            }
            contract.plain = {key: node for key, node in contract.plain.items() if key != name}
    return contract
