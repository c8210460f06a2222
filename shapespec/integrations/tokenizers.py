"""Hugging Face's tokenizers are saved in Rust, past the file hooks."""

from __future__ import annotations

import sys

from shapespec.run.isolation.guard import files_of
from shapespec.run.kernel.session import Session


def install(session: Session) -> None:
    files_of(session).divert_argument(sys.modules["tokenizers"].Tokenizer, "save", 1, "path")
