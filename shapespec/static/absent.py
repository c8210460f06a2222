"""What stands for a value that can't be made. A function that never uses it is still checked."""

from __future__ import annotations

import sys
from typing import Any, NoReturn

from shapespec.contracts.building import CannotBuildError
from shapespec.report.locations import PACKAGE_ROOT, is_user_file

_USES = (
    *("bool", "len", "iter", "contains", "getitem", "setitem", "call", "enter", "fspath", "str"),
    *("format", "int", "float", "index", "array", "neg", "lt", "le", "gt", "ge", "eq", "ne"),
    *(f"{side}{op}" for op in ("add", "sub", "mul", "truediv", "matmul") for side in ("", "r")),
)


class Absences:
    """Of one call. `used` is kept, since the code may catch the error."""

    def __init__(self) -> None:
        self.used: CannotBuildError | None = None
        self._first: CannotBuildError | None = None

    def stand_in(self, reason: CannotBuildError) -> Any:
        self._first = self._first or reason

        def refuse(*_: object, **__: object) -> NoReturn:
            self.used = self.used or reason
            raise reason

        def attribute(_: object, name: str) -> NoReturn:
            caller = sys._getframe(1).f_code.co_filename
            # We and the frameworks look at any object that is stored or passed on.
            if caller.startswith(PACKAGE_ROOT) or (name[:1] == "_" and not is_user_file(caller)):
                raise AttributeError(name)
            refuse()

        def kind(value: object) -> type:
            """`isinstance` asks for it."""
            if is_user_file(sys._getframe(1).f_code.co_filename):
                refuse()
            return type(value)

        members = {f"__{use}__": refuse for use in _USES} | {"__hash__": object.__hash__}
        return type(
            "NotGiven",
            (_Absent,),
            {**members, "__getattr__": attribute, "__class__": property(kind)},
        )()

    def raise_if_to_blame(self, error: object) -> None:
        """Code in C, and a contract, name the class of a value that they reject."""
        if reason := self.used or (self._first if "NotGiven" in str(error) else None):
            raise reason


class _Absent:
    pass


def is_absent(value: object) -> bool:
    return issubclass(type(value), _Absent)
