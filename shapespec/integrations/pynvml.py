"""NVML, answering for the run's cards. What we don't answer is "not supported", as NVML has it."""

from __future__ import annotations

import sys
from collections.abc import Callable
from types import SimpleNamespace
from typing import NamedTuple, NoReturn

from shapespec.run.isolation.machine import DRIVER_VERSION, uuid_of
from shapespec.run.kernel.session import Session


class _Handle(NamedTuple):
    number: int


def install(session: Session) -> None:
    nvml, card = sys.modules["pynvml"], session.card

    def by_index(index: int) -> _Handle:
        if not 0 <= index < session.gpus:
            raise nvml.NVMLError(nvml.NVML_ERROR_INVALID_ARGUMENT)
        return _Handle(index)

    def memory(_: _Handle, version: object = None) -> SimpleNamespace:
        return SimpleNamespace(total=card.memory, free=card.memory, used=0, reserved=0)

    def not_supported(_: object) -> NoReturn:
        raise nvml.NVMLError(nvml.NVML_ERROR_NOT_SUPPORTED)

    answers: dict[str, Callable[..., object]] = {
        "nvmlInit": lambda: None,
        "nvmlInitWithFlags": lambda _: None,
        "nvmlShutdown": lambda: None,
        "nvmlSystemGetDriverVersion": lambda: DRIVER_VERSION,
        "nvmlSystemGetCudaDriverVersion": lambda: 13000,
        "nvmlDeviceGetCount": lambda: session.gpus,
        "nvmlDeviceGetHandleByIndex": by_index,
        "nvmlDeviceGetHandleByUUID": lambda uuid: by_index(int(uuid[-12:])),
        "nvmlDeviceGetIndex": lambda handle: handle.number,
        "nvmlDeviceGetUUID": lambda handle: f"GPU-{uuid_of(handle.number)}",
        "nvmlDeviceGetName": lambda _: card.name,
        "nvmlDeviceGetCudaComputeCapability": lambda _: card.capability,
        "nvmlDeviceGetMemoryInfo": memory,
        "nvmlDeviceGetUtilizationRates": lambda _: SimpleNamespace(gpu=0, memory=0),
        "nvmlDeviceGetTemperature": lambda *_: 30,
        "nvmlDeviceGetPowerUsage": lambda _: 50_000,  # mW
        "nvmlDeviceGetComputeRunningProcesses": lambda _: [],
        "nvmlDeviceGetGraphicsRunningProcesses": lambda _: [],
        "_nvmlGetFunctionPointer": not_supported,
    }
    for name, answer in answers.items():
        if hasattr(nvml, name):
            session.patches.replace(nvml, name, answer)
