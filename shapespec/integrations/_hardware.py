"""For libraries that remember what they found out about the machine."""

from types import ModuleType

from shapespec.run.kernel.patches import Patches

_ABOUT_HARDWARE = ("cuda", "gpu", "bf16", "tf32", "fp16", "accel", "flash", "distribution")
_OTHER_BACK_ENDS = ("mps", "xpu", "npu", "hpu", "mlu", "musa", "xla")


def forget_hardware(patches: Patches, module_name: str) -> None:
    """Empty a module's caches of answers such as "is CUDA available", before and after the run."""

    def forget(module: ModuleType) -> None:
        _clear_caches(module)
        patches.callback(_clear_caches, module)

    patches.when_imported(module_name, forget)


def _clear_caches(module: ModuleType) -> None:
    for name, value in vars(module).items():
        if any(word in name.lower() for word in (*_ABOUT_HARDWARE, *_OTHER_BACK_ENDS)):
            asks = getattr(value, "is_available", value) if isinstance(value, type) else value
            getattr(asks, "cache_clear", int)()
