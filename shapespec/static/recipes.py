"""Making again what a script's dry run has built and passed."""

from __future__ import annotations

import pickle
from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce
from pathlib import Path
from types import ModuleType
from typing import Any

from shapespec.contracts.building import CannotBuildError
from shapespec.contracts.examples import example
from shapespec.contracts.hints import spec_node
from shapespec.contracts.spec import Spec
from shapespec.run.job.recipes import BuildRecipe, Name, Recipes, name_of
from shapespec.static.subjects import Subjects


@dataclass
class Observed:
    """Fits `subjects.Examples`."""

    recipes: list[Recipes]
    load: Callable[[Path], ModuleType]

    def instance(self, cls: type) -> Callable[[Subjects], object] | None:
        name = name_of(cls)
        found = next((each.objects[name] for each in self.recipes if name in each.objects), None)
        return None if found is None else self._maker(found)

    def argument(self, function: object, parameter: str) -> Callable[[Subjects], object] | None:
        name = name_of(function) if hasattr(function, "__qualname__") else None
        for each in self.recipes:
            if parameter in each.arguments.get(name, {}):  # type: ignore[arg-type]
                return self._maker(each.arguments[name][parameter])  # type: ignore[index]
        return None

    def shapes(self, function: object) -> dict[str, tuple[int, ...]]:
        name = name_of(function)
        return next((each.shapes[name] for each in self.recipes if name in each.shapes), {})

    def _maker(self, recipe: object) -> Callable[[Subjects], object]:
        return lambda subjects: self._made(recipe, subjects)

    def _made(self, recipe: object, subjects: Subjects) -> Any:
        if not isinstance(recipe, BuildRecipe):
            return recipe
        if recipe.kind == "pickle":
            return pickle.loads(recipe.parts)  # our own bytes, of this very command
        if recipe.kind == "array":
            framework, shape, dtype = recipe.parts
            if dtype.startswith("float") and framework == subjects.arrays.backend:
                node = spec_node(Spec(f"{dtype}{list(shape)}"))
                return subjects.builder(node).build(node, "an array")
            # Zeros are valid as ids, and as the words of a random key.
            return example(
                f"{'key' if dtype[:3] == 'key' else dtype}{list(shape)}", None, framework
            )
        if recipe.kind == "items":
            return recipe.subject(self._made(item, subjects) for item in recipe.parts)
        parts = {key: self._made(item, subjects) for key, item in (recipe.parts or {}).items()}
        if recipe.kind == "table":
            return parts
        subject = self._named(recipe.subject)
        if recipe.kind == "call":
            return subjects.build(subject, subject.__name__, parts)
        if recipe.kind == "state":
            subject = object.__new__(subject)
            vars(subject).update(parts)
        return subject

    def _named(self, name: Name) -> Any:
        try:
            return reduce(getattr, name.qualname.split("."), self.load(Path(name.file)))
        except AttributeError:
            raise CannotBuildError(f"{name.qualname} can't be reached from its module") from None
