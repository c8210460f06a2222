"""timm: a model whose folder has no weights keeps those that it was built with."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from shapespec.integrations._config_only import ConfigOnly, forget_job
from shapespec.run.kernel.session import Session

__all__ = ["forget_job", "install"]


def install(session: Session) -> None:
    folders = session.extension(ConfigOnly)

    def load(
        original: Callable[..., None], model: Any, pretrained_cfg: Any = None, *args: Any, **kw: Any
    ) -> None:
        config = pretrained_cfg or getattr(model, "pretrained_cfg", {})
        if config.get("source") == "local-dir" and folders.lacks_weights(config["file"]):
            folders.note(config["file"])
        else:
            original(model, pretrained_cfg, *args, **kw)

    session.patches.when_imported(
        "timm.models._builder", lambda module: session.patches.wrap(module, "load_pretrained", load)
    )
