"""The command that made a report, without its passwords and keys, since a report is shared."""

from __future__ import annotations

import os
import re
import shlex
from collections.abc import Sequence
from itertools import pairwise

_SECRET_NAME = r"[\w.+-]*(?:password|secret|token|api[_-]?key)"
_SECRET_FLAG = re.compile(f"-{_SECRET_NAME}", re.IGNORECASE)
_SECRET_VALUE = re.compile(rf"\b({_SECRET_NAME}=)\S+", re.IGNORECASE)
# A URL's login or query, or a long run of letters and digits.
_SECRET_FORM = re.compile(r"(?<=://)[^/\s@]+(?=@)|(?<=\w\?)\S+|(?=[a-zA-Z]*\d)[a-zA-Z\d]{20,}")


def command_line(words: Sequence[str]) -> str:
    shown = [_shown(word, before) for before, word in pairwise(["", *words])]
    return " ".join(word if word == "{}" else shlex.quote(word) for word in shown)


def _shown(word: str, before: str) -> str:
    if os.path.exists(word):
        return word
    if _SECRET_FLAG.fullmatch(before) and not word.startswith("-"):
        return "..."
    return _SECRET_FORM.sub("...", _SECRET_VALUE.sub(r"\1...", word))
