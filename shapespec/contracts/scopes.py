"""Resolving annotations that are strings, as under `from __future__ import annotations`."""

from __future__ import annotations

import builtins
import sys
import types
import warnings
from collections.abc import Mapping
from typing import Annotated, Any

from shapespec.contracts.spec import Spec
from shapespec.core.code import original_code
from shapespec.core.errors import ShapeSpecError

_TYPE_MODULES = ("typing", "typing_extensions", "types")


class Unknown(type):
    """The class of what stands for an undefined name, such as one under `TYPE_CHECKING`."""

    def __getattr__(cls, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return _unknown(f"{cls.__name__}.{name}")

    def __getitem__(cls, item: object) -> Any:
        return cls

    def __call__(cls, *args: object, **kwargs: object) -> Any:
        return cls


def _unknown(name: str) -> Unknown:
    return Unknown(name, (), {})


class Scope(dict[str, Any]):
    """The names that an annotation sees. `missing` collects the undefined ones that matter."""

    def __init__(
        self, module: Mapping[str, Any], local: Mapping[str, Any], missing: list[str]
    ) -> None:
        super().__init__(local)
        self.module, self.missing = module, missing

    def __missing__(self, name: str) -> Any:
        for names in (self.module, vars(builtins), {"Annotated": Annotated, "Spec": Spec}):
            if name in names:
                return names[name]
        return _unknown(name)

    def within(self, owner: Any) -> Scope:
        """The scope of a class or alias, which may come from another module."""
        module = sys.modules.get(getattr(owner, "__module__", ""))
        names = vars(module) if module is not None else self.module
        local = dict(self) if names.get("__name__") == self.module.get("__name__") else {}
        local |= type_names(vars(owner)) if isinstance(owner, type) else {}
        local |= {param.__name__: param for param in getattr(owner, "__type_params__", ())}
        return Scope(names, {owner.__name__: owner, **local}, self.missing)

    def resolve(self, source: str) -> Any:
        """Evaluate the Python source of an annotation, as `typing.get_type_hints` does."""
        try:
            return eval(source.strip().removeprefix("*"), {}, self)
        except ShapeSpecError:
            raise
        except Exception:  # free text, or a class that is generic only for type checkers
            return _unknown(source) if {'"', "'"} & set(source) else Any


def warn_of_missing(missing: list[str], subject: str) -> None:
    if missing:
        names = ", ".join(map(repr, dict.fromkeys(missing)))
        warnings.warn(
            f"{subject}: {names} is not defined at run time, so any spec in it goes unchecked",
            stacklevel=4,
        )


def type_names(names: Mapping[str, Any]) -> dict[str, Any]:
    """The variables that an annotation could use. Keeping others would keep arrays alive."""
    return {
        name: value
        for name, value in names.items()
        if isinstance(value, (type, types.ModuleType, Spec, str, int))
        or type(value).__module__ in _TYPE_MODULES
    }


def enclosing_names(frame: types.FrameType | None) -> dict[str, Any]:
    """The types defined in a running class body or function, and in the function around a class."""
    names: dict[str, Any] = {}
    while frame is not None and frame.f_code.co_name != "<module>":
        names = type_names(frame.f_locals) | names
        outer, code = frame.f_back, original_code(frame.f_code)
        if outer is None or not any(code is const for const in outer.f_code.co_consts):
            break
        frame = outer
    return names
