"""CUDA graphs. A capture runs as usual, and a replay makes its results unknown again."""

from __future__ import annotations

import weakref
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from shapespec.run.kernel.patches import Patches
from shapespec.run.torch import private
from shapespec.run.torch.engine.operators import describe
from shapespec.run.torch.engine.runtime import current
from shapespec.run.torch.engine.tensor import AbstractTensor, ensure_block, tensors_in


class _Capture(private.DispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.count, self.results = 0, list[weakref.ref[torch.Tensor]]()

    def __torch_dispatch__(
        self, op: private.Overload, types: Sequence[type], args: Any = (), kwargs: Any = None
    ) -> Any:
        result, operator = op(*args, **kwargs or {}), describe(op)
        self.count += 1
        if not operator.is_view and not operator.takes_device:  # a factory repeats itself
            given = operator.bind(args, kwargs or {})
            changed = tensors_in([result, *(given.get(name) for name in operator.written)])
            self.results += [weakref.ref(x) for x in changed if isinstance(x, AbstractTensor)]
        return result


class _Graph:
    def __init__(self, *_: object, **__: object) -> None:
        self._capture: _Capture | None = None
        self._open = ExitStack()

    def capture_begin(self, *_: object, **__: object) -> None:
        run, self._capture = current.run, _Capture()
        run.session.assume("a CUDA graph was traced once, as it was captured")
        run.is_capturing = True
        self._open.callback(setattr, run, "is_capturing", False)
        self._open.enter_context(private.dispatch_mode_entered(self._capture))
        run.late_patches.callback(self._open.close)

    def capture_end(self) -> None:
        self._open.close()

    def replay(self) -> None:
        if self._capture is None:
            raise RuntimeError("Called CUDAGraph::replay without a preceding successful capture.")
        self._capture.results = [ref for ref in self._capture.results if ref() is not None]
        for ref in self._capture.results:
            if (tensor := ref()) is not None:
                ensure_block(tensor).forget()
        current.run.session.budget.count_ops(self._capture.count)

    def reset(self) -> None:
        self._capture = None

    def pool(self) -> tuple[int, int]:
        return 0, 0

    def register_generator_state(self, generator: object) -> None: ...

    def instantiate(self) -> None: ...

    def enable_debug_mode(self) -> None: ...


@contextmanager
def _capturing(cuda_graph: _Graph, *_: object, **__: object) -> Iterator[None]:
    cuda_graph.capture_begin()
    try:
        yield
    finally:
        cuda_graph.capture_end()


def install_graphs(patches: Patches) -> None:
    patches.replace(torch.compiler, "cudagraph_mark_step_begin", lambda: None)
    for module in (torch.cuda, torch.cuda.graphs):
        patches.set(module, "CUDAGraph", _Graph)
        patches.replace(module, "graph", _capturing)
        patches.replace(module, "graph_pool_handle", lambda: (0, 0))
        patches.replace(module, "is_current_stream_capturing", lambda: current.run.is_capturing)
