"""diffusers: a model whose folder has no weights gets stand-ins with the shapes of its config."""

from __future__ import annotations

import json
import os
import tempfile
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from shapespec.integrations._config_only import ConfigOnly, forget_job, wrap_class_method
from shapespec.integrations._weight_files import write_blank
from shapespec.run.isolation.guard import files_of
from shapespec.run.kernel.session import Session

__all__ = ["forget_job", "install"]


def install(session: Session) -> None:
    folders, files = session.extension(ConfigOnly), files_of(session)

    def load(original: Callable[..., Any], cls: Any, /, *args: Any, **kwargs: Any) -> Any:
        name = args[0] if args else kwargs.get("pretrained_model_name_or_path")
        folder = os.path.join(str(name), kwargs.get("subfolder") or "")
        if folders.lacks_weights(folder):
            for file, tensors in _files_for(cls, folder, kwargs.get("variant")).items():
                descriptor, blank = tempfile.mkstemp(dir=files.policy.folder)
                os.close(descriptor)
                write_blank(blank, tensors, {"format": "pt"})
                files.stand_in(os.path.join(folder, file), blank)
            folders.note(os.path.normpath(folder))
        return original(cls, *args, **kwargs)

    def patch(module: ModuleType) -> None:
        wrap_class_method(session.patches, module.ModelMixin, "from_pretrained", load)

    session.patches.when_imported("diffusers.models.modeling_utils", patch)


def _files_for(cls: Any, folder: str, variant: str | None) -> dict[str, dict[str, Any]]:
    """The tensors of each shard that the folder's index names, or else of the one file."""
    import torch

    with torch.device("meta"):
        tensors = cls.from_config(cls.load_config(folder)).state_dict()
    infix = f".{variant}" if variant else ""
    index = Path(folder, f"diffusion_pytorch_model.safetensors.index{infix}.json")
    if not index.is_file():
        return {f"diffusion_pytorch_model{infix}.safetensors": tensors}
    shards: dict[str, dict[str, Any]] = {}
    for name, file in json.loads(index.read_bytes())["weight_map"].items():
        shard = shards.setdefault(os.path.basename(file), {})
        shard |= {name: tensors[name]} if name in tensors else {}
    return shards
