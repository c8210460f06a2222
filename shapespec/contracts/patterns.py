"""What a spec says about one array, once its text is read."""

from __future__ import annotations

from dataclasses import dataclass, field

from shapespec.contracts.dtype_sets import DTypeSet
from shapespec.core.dims.expressions import Expression


@dataclass(frozen=True)
class Axis:
    """One axis, or a run of them. Without a `size` or a `run` name it fits anything."""

    size: Expression | None = None
    variadic: bool = False
    run: str | None = None  # such as "*batch"; the star keeps it apart from an axis's name
    broadcast: bool = False  # 1 fits as well

    def __str__(self) -> str:
        text = (self.run or "...") if self.variadic else str(self.size or "_")
        return "#" * self.broadcast + text


@dataclass(frozen=True)
class Pattern:
    dtypes: DTypeSet
    axes: tuple[Axis, ...]
    conditions: tuple[Expression, ...] = ()
    low: Expression | None = None  # both ends of the range are inside it
    high: Expression | None = None
    device: str | None = None
    text: str = field(init=False, repr=False)

    @property
    def variadic_index(self) -> int | None:
        return next((i for i, axis in enumerate(self.axes) if axis.variadic), None)

    @property
    def has_range(self) -> bool:
        return self.low is not None or self.high is not None

    @property
    def names(self) -> list[str]:
        parts = [*(axis.size for axis in self.axes), *self.conditions, self.low, self.high]
        runs = [axis.run for axis in self.axes if axis.run]
        return [*runs, *(name for part in parts if part for name in part.names)]

    def fits_rank(self, rank: int) -> bool:
        return rank == len(self.axes) if self.variadic_index is None else rank >= len(self.axes) - 1

    @property
    def range_text(self) -> str:
        return f"{self.low or ''}..{self.high or ''}"

    def __post_init__(self) -> None:
        # Made now, as `torch.compile` can't trace its making when a mismatch is reported.
        object.__setattr__(self, "text", self._format())

    def __str__(self) -> str:
        return self.text

    def _format(self) -> str:
        text = f"{self.dtypes}[{', '.join(map(str, self.axes))}]"
        if self.has_range:
            text += f" in {self.range_text}"
        if self.device:
            text += f" on {self.device}"
        if self.conditions:
            text += f" where {', '.join(map(str, self.conditions))}"
        return text
