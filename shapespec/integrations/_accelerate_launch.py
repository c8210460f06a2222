"""The launch line of `accelerate launch`. Its own code reads the flags and the config file."""

from __future__ import annotations

import argparse
import os
from collections.abc import Sequence
from importlib import import_module
from types import ModuleType, SimpleNamespace
from typing import NoReturn

from shapespec.core.errors import ShapeSpecError, UsageError
from shapespec.integrations._hardware import forget_hardware
from shapespec.run.driver.launching.launch import (
    Launch,
    StartsNoJob,
    World,
    count_of,
    gpus_of_a_node,
    target_of,
)
from shapespec.run.driver.launching.torchrun import world_of
from shapespec.run.kernel.patches import Patches


def parse_command(words: Sequence[str], ranks: int | None) -> Launch:
    if list(words[:1]) != ["launch"]:
        raise StartsNoJob("of accelerate's commands, only `accelerate launch` can be dry-run")
    return parse(words[1:], ranks)


def parse(words: Sequence[str], ranks: int | None) -> Launch:
    try:
        command = import_module("accelerate.commands.launch")
    except ImportError as error:
        raise UsageError(f"`accelerate launch` needs accelerate to be installed: {error}") from None
    try:
        with Patches() as patches:
            _pretend_to_have_gpus(patches, command, ranks)
            return _read(command, words, patches)
    except ShapeSpecError:
        raise
    except Exception as error:
        raise UsageError(f"accelerate launch: {type(error).__name__}: {error}") from None


def _pretend_to_have_gpus(patches: Patches, command: ModuleType, ranks: int | None) -> None:
    count = gpus_of_a_node(ranks)
    gpus = SimpleNamespace(device_count=lambda: count)
    helpers = import_module("accelerate.utils.launch")
    forget_hardware(patches, "accelerate.utils.imports")
    patches.replace(import_module("torch").cuda, "device_count", gpus.device_count)
    for module, name, answer in (
        (command, "get_torch_accelerator_backend", ("cuda", gpus)),
        (command, "is_bf16_available", True),
        (helpers, "is_fp8_available", True),
        (helpers, "is_port_in_use", False),
        (helpers, "get_free_port", 29500),
    ):
        if hasattr(module, name):
            patches.replace(module, name, lambda *_, answer=answer, **__: answer)
    patches.set(command.logger, "disabled", True)  # it warns of each default


def _read(command: ModuleType, words: Sequence[str], patches: Patches) -> Launch:
    def refuse(message: str) -> NoReturn:
        raise UsageError(f"accelerate launch: {message}")

    parser: argparse.ArgumentParser = command.launch_command_parser()
    patches.set(parser, "error", refuse)
    flags, config, precision_is_configured = command._validate_launch_command(
        parser.parse_args(words)
    )
    if flags.tpu and not flags.cpu:
        raise UsageError("accelerate launch: a job for TPUs can't be dry-run")
    is_distributed = (
        flags.multi_gpu or flags.use_fsdp or flags.use_megatron_lm or flags.use_deepspeed
    )
    world = World(is_given=True)
    if flags.cpu or not is_distributed:
        variables = command.prepare_simple_launcher_cmd_env(flags)[1]
    else:
        flags.machine_rank = flags.machine_rank or 0  # the ranks of every machine run here
        nodes = count_of(flags.num_machines or 1, "--num_machines")
        per_node = count_of(
            count_of(flags.num_processes, "--num_processes") // nodes, "--num_processes"
        )
        if flags.use_deepspeed:
            fields = [
                *(config.deepspeed_config if config else ()),
                *["mixed_precision"] * precision_is_configured,
            ]
            flags.deepspeed_fields_from_accelerate_config = ",".join(fields)
            variables = command.prepare_deepspeed_cmd_env(flags)[1]
        else:
            variables = command.prepare_multi_gpu_env(flags)
        world = world_of(nodes, per_node, {**vars(flags), "master_port": flags.main_process_port})
    changed = {
        name: str(value) for name, value in variables.items() if os.environ.get(name) != value
    }
    target = target_of(
        flags.training_script,
        is_module=flags.module,
        is_program=flags.no_python,
        launcher="accelerate launch",
    )
    return Launch(target, flags.training_script_args, world, changed)
