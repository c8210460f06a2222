"""peft: an adapter whose folder has no weights keeps those that it was built with."""

from __future__ import annotations

import os
from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any

from shapespec.integrations._config_only import ConfigOnly, forget_job
from shapespec.run.kernel.patches import Patches
from shapespec.run.kernel.session import Session

__all__ = ["forget_job", "install"]


def install(session: Session) -> None:
    folders = session.extension(ConfigOnly)

    def load(
        module: ModuleType,
        original: Callable[..., Any],
        model: Any,
        model_id: Any,
        adapter_name: str,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        def own_weights(*_: object, **__: object) -> Any:
            return module.get_peft_model_state_dict(
                model, adapter_name=adapter_name, save_embedding_layers=False
            )

        folder = os.path.join(model_id, kwargs.get("subfolder") or "")
        with Patches() as patches:
            if folders.lacks_weights(folder, "adapter_config.json"):
                patches.replace(module, "load_peft_weights", own_weights)
                folders.note(os.path.normpath(folder))
            return original(model, model_id, adapter_name, *args, **kwargs)

    def patch(module: ModuleType) -> None:
        session.patches.wrap(module.PeftModel, "load_adapter", partial(load, module))

    session.patches.when_imported("peft.peft_model", patch)
