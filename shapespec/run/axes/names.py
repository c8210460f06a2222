"""Names for dimensions. Two share one only if the job has lined them up, never for their size."""

from __future__ import annotations

from shapespec.run.axes.factors import Axis, Dimension, Factors, Meaning, size_of

_MAX_OFFSET = 2  # as in `T-1`; a shorter part of `T` has nothing to do with its length


class Names:
    def __init__(self, factors: Factors) -> None:
        self._factors, self._read = factors, 0
        self._given: dict[Dimension, str] = {}
        self._same: dict[Dimension, Dimension] = {}

    def _leader(self, dimension: Dimension) -> Dimension:
        meetings, self._read = self._factors.meetings[self._read :], len(self._factors.meetings)
        for _, first, second in meetings:
            if [f.size for f in first] == [f.size for f in second]:
                for one, other in zip(first, second, strict=True):
                    if one.is_whole and other.is_whole and one.is_data and not other.is_feature:
                        self._join(self._leader(one.dimension), self._leader(other.dimension))
        while dimension in self._same:
            dimension = self._same[dimension]
        return dimension

    def _join(self, leader: Dimension, other: Dimension) -> None:
        if leader is not other and not (leader in self._given and other in self._given):
            self._same[other] = leader
            if other in self._given:
                self._given[leader] = self._given.pop(other)

    def give(self, dimension: Dimension, name: str) -> None:
        """The first name stays."""
        self._given.setdefault(self._leader(dimension), name)

    def knows_kin_of(self, dimension: Dimension) -> bool:
        return self._name_of(dimension) is not None

    def _name_of(self, dimension: Dimension) -> str | None:
        if (name := self._given.get(leader := self._leader(dimension))) is not None:
            return name
        roots = dimension.root, leader.root
        for named, name in self._given.items():
            more = dimension.size - named.size
            is_kin = any(self._leader(root) is self._leader(named.root) for root in roots)
            if is_kin and dimension.meaning is Meaning.DATA and abs(more) <= _MAX_OFFSET:
                return f"{name}{more:+}" if more else name
        return None

    def of(self, axis: Axis) -> str | None:
        """Such as `B`, `T-1` or `B*4`."""
        names = [self._name_of(f.dimension) if f.is_whole else None for f in axis]
        if not any(names):
            return None
        parts = [name or str(factor.size) for name, factor in zip(names, axis, strict=True)]
        return "*".join(f"({p})" if len(parts) > 1 and {*p} & {*"+-"} else p for p in parts)

    def text_of(self, axis: Axis) -> str:
        return self.of(axis) or str(size_of(axis))
