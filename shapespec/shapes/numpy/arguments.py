"""The types of NumPy's arguments as a rule gets them: any integer may be a dim or abstract."""

from collections.abc import Sequence
from typing import SupportsIndex

Integers = SupportsIndex | Sequence[SupportsIndex]  # a shape, or one or several axes
