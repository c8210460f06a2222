"""Training libraries that ask about the hardware, or remember what they found."""

from __future__ import annotations

from functools import partial
from typing import Any

from shapespec.run.isolation.patches import Patches
from shapespec.run.torch import private
from shapespec.run.torch.safetensors_files import install_safetensors

# Each caches answers such as "is CUDA available" in `functools` caches.
_CACHING_MODULES = (
    "transformers.utils.import_utils",
    "accelerate.utils.imports",
    "accelerate.utils.environment",
)


def install_stacks(patches: Patches) -> None:
    def forget_hardware(module: Any) -> None:
        _clear_caches(module)
        patches.callback(_clear_caches, module)

    def isolate_accelerate(module: Any) -> None:
        for cls in (module.PartialState, module.AcceleratorState, module.GradientState):
            private.isolate_shared_state(patches, cls)

    def skip_seed_exchange(module: Any) -> None:
        """It would seed a generator with a tensor from another rank, which is unknown."""
        patches.replace(module, "synchronize_rng_state", lambda *_, **__: None)

    for name in _CACHING_MODULES:
        patches.when_imported(name, forget_hardware)
    patches.when_imported("accelerate.state", isolate_accelerate)
    patches.when_imported(
        "transformers.integrations.hub_kernels", partial(private.keep_torch_layers, patches)
    )
    patches.when_imported("accelerate.utils.random", skip_seed_exchange)
    install_safetensors(patches)


def _clear_caches(module: Any) -> None:
    for name, value in vars(module).items():
        about_hardware = any(
            word in name for word in ("cuda", "gpu", "bf16", "tf32", "fp16", "accel")
        )
        if about_hardware and hasattr(value, "cache_clear"):
            value.cache_clear()
