"""Every use of `torch.distributed`'s private API. `test_private.py` pins each."""

from __future__ import annotations

import inspect
import sys
import traceback
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from torch.distributed import distributed_c10d

from shapespec.run.kernel.patches import Patches

c10d: Any = distributed_c10d
_C: Any = torch._C._distributed_c10d

FUNCTIONAL_NAMESPACES = ("_c10d_functional", "_dtensor")


def finished_work(*, boxed: bool) -> Any:
    work = _C.FakeWork()
    return work.boxed() if boxed else work


def group_name_of(group: Any) -> str:
    """Operators are given a group as a name, as an object, or boxed for TorchScript."""
    if isinstance(group, torch.ScriptObject):
        group = c10d.ProcessGroup.unbox(group)
    return group if isinstance(group, str) else str(group.group_name)


def make_groups_fake(patches: Patches, created: Callable[[str, list[int], str], None]) -> None:
    """Give each new group the fake backend, while it reports the one that was asked for."""

    def around(original: Callable[..., Any], *args: object, **kwargs: object) -> Any:
        from torch.testing._internal.distributed import fake_pg  # noqa: F401  # registers it

        call = inspect.signature(original).bind(*args, **kwargs)
        given = call.arguments
        requested = given["backend"]
        given |= {"backend": c10d.Backend("fake"), "backend_options": None, "device_id": None}
        group, store = original(*call.args, **call.kwargs)
        ranks = given["global_ranks_in_group"] or range(given["group_size"])
        created(str(given["group_name"]), [int(rank) for rank in ranks], str(requested))
        if group in c10d._world.pg_map:
            c10d._world.pg_map[group] = requested, c10d._world.pg_map[group][1]
        return group, store

    patches.wrap(c10d, "_new_process_group_helper", around)
    patches.replace(c10d, "_get_default_timeout", lambda _: c10d.default_pg_timeout)
    patches.replace(c10d, "_store_based_barrier", lambda *_, **__: None)


def keep_world(patches: Patches) -> None:
    """Tear down the groups that the run made."""
    if c10d.is_initialized():
        return

    def reset() -> None:
        if c10d.is_initialized():
            c10d.destroy_process_group()

    patches.callback(reset)


def replace_sync_batch_norm(patches: Patches, apply: Callable[..., Any]) -> None:
    function = torch.nn.modules.batchnorm.sync_batch_norm  # type: ignore[attr-defined]
    patches.set(function, "apply", staticmethod(apply))


def neutralise_ddp(patches: Patches) -> None:
    """These would talk to the C++ reducer, which our DDP does not build."""
    ddp = torch.nn.parallel.DistributedDataParallel
    for name in ("_register_builtin_comm_hook", "_register_fused_optim"):
        patches.replace(ddp, name, lambda *_, **__: None)
    patches.replace(ddp, "_set_static_graph", lambda self: setattr(self, "static_graph", True))
    patches.replace(ddp, "_get_ddp_logging_data", lambda self: {})
    patches.replace(ddp, "__getstate__", lambda self: {**vars(self), "process_group": None})
    patches.replace(ddp, "__setstate__", torch.nn.Module.__setstate__)


def ignored_by_ddp(module: torch.nn.Module) -> set[str]:
    return set(getattr(module, "_ddp_params_and_buffers_to_ignore", ()))


def reduction_name(reduction: Any) -> str | None:
    """Such as "sum". In-place collectives get it boxed, functional ones as a string."""
    if not isinstance(reduction, torch.ScriptObject):
        return reduction and str(reduction).lower()
    if hasattr(reduction, "op"):
        return str(_C.ReduceOp.RedOpType(reduction.op()).name.lower())
    # Older releases can't open the box, but torch's function that made it still has the options.
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame.f_globals is vars(c10d):
            for value in frame.f_locals.values():
                if type(value).__name__.endswith("Options") and hasattr(value, "reduceOp"):
                    return str(value.reduceOp.op.name.lower())
    return None


def skip_dtensor_seeding(patches: Patches, tensor_package: Any) -> None:
    """DTensor keeps its shards' random streams apart on the GPU, which changes no shape."""
    tracker = tensor_package._random.OffsetBasedRNGTracker
    patches.set(tensor_package._random, "_rng_tracker", None)
    patches.replace(tracker, "__init__", lambda *_, **__: None)
    patches.replace(tracker, "_distribute_region", lambda *_, **__: nullcontext())
    patches.set(tracker, "distribute_region_enabled", False)


def infer_pipeline_shapes(patches: Patches, stage: Any) -> None:
    """Stages vote by tensor on whether all know their shapes; "no" works whatever they know."""
    if hasattr(stage.PipelineStage, "_warmup_backward_result"):
        patches.wrap(
            stage.PipelineStage,
            "_warmup_backward_result",
            lambda original, *args, **kwargs: torch.zeros_like(original(*args, **kwargs)),
        )
    elif hasattr(stage.PipelineStage, "_get_init_p2p_neighbors_ops"):
        # Older stages warm NCCL up by sending an int64 to where a float32 is due.
        patches.replace(stage.PipelineStage, "_get_init_p2p_neighbors_ops", lambda _: [])


def is_coalescing() -> bool:
    return bool(c10d._world.pg_coalesce_state)
