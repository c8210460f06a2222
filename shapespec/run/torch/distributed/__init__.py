"""`torch.distributed` on one CPU: fake process groups, and a record of what each rank sends."""

from __future__ import annotations

from functools import partial

import torch

from shapespec.run.kernel.patches import Patches


def install_distributed(patches: Patches) -> None:
    if torch.distributed.is_available():
        from shapespec.run.torch.distributed import collectives, ddp, groups, objects
        from shapespec.run.torch.distributed.sharded_checkpoints import install_sharded_checkpoints

        groups.install_groups(patches)
        collectives.install_collectives(patches)
        objects.install_object_collectives(patches)
        ddp.install_ddp(patches)
        install = partial(install_sharded_checkpoints, patches)
        patches.when_imported("torch.distributed.checkpoint", install)
