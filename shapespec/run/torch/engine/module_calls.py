"""The modules that are being called, in one wrapper for all who ask."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from types import FrameType

from torch import nn

from shapespec.report.locations import is_user_file
from shapespec.run.kernel.patches import Patches
from shapespec.run.torch import private
from shapespec.run.torch.engine.runtime import thread

Line = tuple[str | None, int | None]


@dataclass(slots=True)
class RunningModule:
    name: str
    outer: RunningModule | None
    called_from: Line | None = None  # once somebody has asked


class ModuleCalls:
    def __init__(self) -> None:
        self.before_each: list[Callable[[nn.Module], None]] = []
        self.before_outermost: list[Callable[[nn.Module, object], None]] = []
        self.name_of: Callable[[nn.Module, str], str] = lambda module, outer: outer
        self.run: Callable[..., object] = lambda call, module, a, k: call(module, *a, **k)

    def install(self, patches: Patches) -> None:
        private.wrap_module_calls(patches, self.call)

    def call(
        self, original: Callable[..., object], module: nn.Module, /, *args: object, **kwargs: object
    ) -> object:
        if thread.is_host_work:
            return original(module, *args, **kwargs)
        outer = thread.module
        name = self.name_of(module, outer.name if outer else "")
        if outer is None:
            for tell in self.before_outermost:
                tell(module, [args, kwargs])
        thread.module = RunningModule(name, outer)
        try:
            for hear in self.before_each:
                hear(module)
            return self.run(original, module, args, kwargs)
        finally:
            thread.module = outer


_CALL = ModuleCalls.call.__code__


def user_line(frame: FrameType | None, running: RunningModule | None) -> Line:
    """The innermost. A library's model is many frames deep, so each call remembers its own."""
    while frame is not None:
        code = frame.f_code
        if code is _CALL and running is not None:
            if running.called_from is None:
                running.called_from = user_line(frame.f_back, running.outer)
            return running.called_from
        if is_user_file(code.co_filename):
            return code.co_filename, frame.f_lineno
        frame = frame.f_back
    return None, None
