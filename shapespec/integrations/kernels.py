"""Hugging Face's kernels, which downloads binaries for the machine's GPU."""

from __future__ import annotations

import re
import sys
from types import ModuleType

from shapespec.run.driver.stubs import is_stub, stub_module
from shapespec.run.kernel.session import Session

_FLASH_ATTENTION = re.compile(r"flash[-_]?att(?:n|ention)[-_]?([23]?)$")


def install(session: Session) -> None:
    if not is_stub(library := sys.modules["kernels"]):
        session.patches.replace(library, "get_kernel", _get_kernel)


def _get_kernel(repo_id: str, *_: object, **__: object) -> ModuleType:
    """Our own flash-attn, or else a stub that is named after the repository."""
    name = repo_id.rpartition("/")[2]
    if (found := _FLASH_ATTENTION.search(name)) is None:
        return stub_module(re.sub(r"\W", "_", name))
    module = stub_module("flash_attn_interface" if found[1] == "3" else "flash_attn")
    vars(module)["flash_attn_interface"] = module
    return module
