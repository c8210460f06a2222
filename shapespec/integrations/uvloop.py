"""uvloop sends from C, where the network guard can't read it. The job gets asyncio's own loop."""

from __future__ import annotations

import asyncio
import sys

from shapespec.run.kernel.session import Session


def install(session: Session) -> None:
    session.patches.set(sys.modules["uvloop"], "Loop", asyncio.SelectorEventLoop)
