"""transformers."""

from __future__ import annotations

import inspect
import os
import sys
import tempfile
from collections import deque
from collections.abc import Callable
from types import FrameType, ModuleType
from typing import Any

from shapespec.integrations._config_only import (
    ConfigOnly,
    forget_job,
    weights_of_model,
    wrap_class_method,
)
from shapespec.integrations._hardware import forget_hardware
from shapespec.integrations._weight_files import write_blank
from shapespec.run.isolation.guard import files_of
from shapespec.run.kernel.learning import EndTokens
from shapespec.run.kernel.session import Session
from shapespec.run.skipping.jumps import Jumps

__all__ = ["forget_job", "install", "is_training_loop"]


def install(session: Session) -> None:
    patches, jumps = session.patches, session.extension(Jumps)

    def keep_torch_layers(hub_kernels: ModuleType) -> None:
        """It would download GPU binaries to replace layers that have the same shapes."""
        if hasattr(hub_kernels, "_kernels_kernelize"):
            patches.replace(hub_kernels, "_kernels_kernelize", lambda model, **_: model)

    def follow_loop(trainer: ModuleType) -> None:
        jumps.follow(trainer.Trainer, "_inner_training_loop", "_run_epoch", "evaluation_loop")

    def follow_schedule(callbacks: ModuleType) -> None:
        jumps.follow(callbacks.DefaultFlowCallback, "on_step_end", "on_epoch_end")
        jumps.allow_moving(callbacks.TrainerState)

    tokenizers: deque[Any] = deque(maxlen=4)

    def built(original: Callable[..., None], tokenizer: Any, /, *args: Any, **kwargs: Any) -> None:
        original(tokenizer, *args, **kwargs)
        tokenizers.append(tokenizer)

    def watch_tokenizers(base: ModuleType) -> None:
        patches.wrap(base.PreTrainedTokenizerBase, "__init__", built)

    def end_tokens(_: EndTokens) -> list[int]:
        ids = (getattr(tokenizer, "eos_token_id", None) for tokenizer in tokenizers)
        return [each for each in ids if isinstance(each, int)]

    session.events.answer(EndTokens, end_tokens)
    patches.when_imported("transformers.tokenization_utils_base", watch_tokenizers)
    patches.when_imported("transformers.trainer", follow_loop)
    patches.when_imported("transformers.trainer_callback", follow_schedule)
    forget_hardware(patches, "transformers.utils.import_utils")
    patches.when_imported("transformers.integrations.hub_kernels", keep_torch_layers)
    patches.when_imported("transformers.modeling_utils", _FromConfig(session).patch)


def is_training_loop(frame: FrameType) -> bool | None:
    return frame.f_globals.get("__name__") == "transformers.trainer" or None


class _FromConfig:
    """A model without weights loads a stand-in, which is written once the model is built."""

    def __init__(self, session: Session) -> None:
        self._session, self._folders = session, session.extension(ConfigOnly)
        self._blanks: set[str] = set()

    def patch(self, module: ModuleType) -> None:
        wrap_class_method(
            self._session.patches, module.PreTrainedModel, "from_pretrained", self._note_load
        )
        if hasattr(module, "_get_resolved_checkpoint_files"):  # since release 4.50
            patches = self._session.patches
            patches.wrap(module, "_get_resolved_checkpoint_files", self._find)
            wrap_class_method(patches, module.PreTrainedModel, "_load_pretrained_model", self._load)

    def _note_load(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        from shapespec.run.torch.learning.loads import Loads

        result = original(*args, **kwargs)
        self._session.extension(Loads).note_loaded(result[0] if type(result) is tuple else result)
        return result

    def _find(self, original: Callable[..., Any], **call: Any) -> Any:
        import torch

        name = call["pretrained_model_name_or_path"]
        folder = name and _folder_at_hand(str(name), call.get("download_kwargs") or call)
        if not folder or call.get("gguf_file") or not self._folders.lacks_weights(folder):
            return original(**call)
        descriptor, blank = tempfile.mkstemp(
            ".safetensors", dir=files_of(self._session).policy.folder
        )
        os.close(descriptor)
        # A config that names no dtype has that of the file's first tensor.
        write_blank(blank, {"any": torch.empty(0, dtype=torch.float32)}, {"format": "pt"})
        self._blanks.add(blank)
        self._folders.note(str(name))
        return [blank], None

    def _load(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        call = inspect.signature(original).bind(*args, **kwargs).arguments
        for blank in self._blanks.intersection(call.get("checkpoint_files") or ()):
            tied = getattr(call["model"], "all_tied_weights_keys", ())
            weights = weights_of_model(call["model"]).items()
            write_blank(blank, {k: each for k, each in weights if k not in tied}, {"format": "pt"})
        return original(*args, **kwargs)


def _folder_at_hand(name: str, options: dict[str, Any]) -> str | None:
    """The model's own folder, or its folder in the cache if the job may not download."""
    subfolder = options.get("subfolder") or ""
    if os.path.isdir(name):
        return os.path.join(name, subfolder)
    if not options.get("local_files_only") or os.path.exists(name):
        return None
    config = sys.modules["transformers.utils.hub"].try_to_load_from_cache(
        name,
        os.path.join(subfolder, "config.json"),
        cache_dir=options.get("cache_dir"),
        revision=getattr(revision := options.get("revision"), "resolved", revision),
    )
    return os.path.dirname(config) if isinstance(config, str) else None
