"""Dry-running a script, a function in one, or a module, as `python` would start it."""

from __future__ import annotations

import ast
import linecache
import os
import runpy
import sys
import traceback
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial
from importlib.machinery import PathFinder
from importlib.util import find_spec
from types import CodeType, ModuleType
from typing import Any

from shapespec.core.errors import ShapeSpecError, UsageError
from shapespec.report.findings import Report
from shapespec.report.locations import Location, counting_as_user_code, is_user_file
from shapespec.report.notebooks import is_notebook
from shapespec.report.settings import did_you_mean
from shapespec.run.driver.dry_run import require_no_arguments, run_job
from shapespec.run.driver.launching.commands import run_command
from shapespec.run.driver.launching.launch import Launch, World
from shapespec.run.driver.launching.lines import launch_of
from shapespec.run.driver.launching.search_path import code_of
from shapespec.run.driver.launching.torchrun import default_world
from shapespec.run.driver.notebooks import running, translation
from shapespec.run.driver.options import Job, RunOptions
from shapespec.run.job.loops import parse_file
from shapespec.run.kernel.patches import Patches, forget_modules
from shapespec.run.kernel.session import current_session
from shapespec.run.ranks.imports import files_imported_at_once, imports_of_script, is_jax_job
from shapespec.run.skipping.reach import with_probes

_Program = tuple[str, Callable[[], object]]  # its file, and what starts it

_MAX_SCRIPT_BYTES = 16 << 20


def run_script(target: str, script_args: Sequence[str] = (), **options: Any) -> Report:
    """`target` is `train.py`, `train.py:main`, `-m package.module` or a launch line's first word.

    `RunOptions` has the options.
    """
    checked = RunOptions(**options)
    if checked.rules is not None:
        _compile(checked.rules)
        checked = replace(checked, rules=os.path.abspath(checked.rules))
    with Patches() as patches:
        launch = launch_of(target, script_args, checked.ranks)
        if launch.is_command and launch.world is None:
            checked = replace(checked, ranks=None, gpus=checked.ranks)
        return run_job(prepare_job(launch, checked, patches), checked)


def prepare_job(launch: Launch, options: RunOptions, patches: Patches) -> Job:
    """Make this process look as it would to the program, until `patches` are undone."""
    world = launch.world or default_world(options.ranks)
    if launch.world is None and launch.is_command:
        world = World(gpus=options.gpus)
    if options.ranks not in (None, world.size):
        raise UsageError(f"the launch line starts {world.size} ranks, and not {options.ranks}")
    patches.set(sys, "path", list(sys.path))
    # They may hold abstract tensors, and the next script may have its own `model.py`.
    patches.callback(forget_modules, set(sys.modules), _is_users_source)
    for name, value in launch.environment.items():
        patches.set_item(os.environ, name, value)
    added = launch.environment.get("PYTHONPATH", "").split(os.pathsep)
    sys.path[:0] = map(os.path.abspath, filter(None, added))
    if launch.is_program:
        return Job(partial(run_command, [launch.target, *launch.arguments]), world, is_command=True)
    if launch.target.startswith("-m"):
        path, start = _module_starter(launch.target[2:].strip(), launch.arguments, patches)
    elif launch.target.startswith("-c "):
        raise UsageError("python -c has no lines to name in a report; put the code in a file")
    else:
        path, start = _file_starter(launch.target, launch.arguments, patches)

    def start_rank() -> None:
        if launch.local_rank_flag is not None:
            local_rank = f"{launch.local_rank_flag}={os.environ.get('LOCAL_RANK', 0)}"
            sys.argv.insert(1, local_rank)
        _run_as_program(start)

    imports = cache(lambda: imports_of_script(path))
    start_job = with_rules(start_rank, options.rules)
    world = with_all_devices(world, imports)
    files = partial(files_imported_at_once, path)
    return Job(start_job, world, imports, files, is_command=launch.is_command, is_launched=True)


def with_all_devices(world: World, imports: Callable[[], set[str]]) -> World:
    """A JAX job is one process with a rank for each GPU."""
    if world.gpus is None or not is_jax_job(imports()):
        return world
    return replace(world, nodes=(world.gpus,) * len(world.nodes))


def with_rules(start: Callable[[], object], rules: str | None) -> Callable[[], object]:
    def start_after_rules() -> None:
        if rules is not None:
            exec(_compile(rules), {"__name__": "shapespec_rules", "__file__": rules})
        start()

    return start_after_rules


def _run_as_program(start: Callable[[], object]) -> None:
    try:
        start()
    except ModuleNotFoundError as error:
        if str(error.name).partition(".")[0] != "torch" or sys.modules.get("torch") is not None:
            raise
        raise UsageError("torch is not installed; install it with `pip install torch`") from None
    except SystemExit as error:
        frames = traceback.walk_tb(error.__traceback__)
        if error.code == 2 and any(f.f_globals.get("__name__") == "argparse" for f, _ in frames):
            raise UsageError("the script refused its arguments; pass them after --") from None
        raise


def _file_starter(target: str, arguments: Sequence[str], patches: Patches) -> _Program:
    path, function = target, None
    if not os.path.exists(target) and target.rpartition(":")[2].isidentifier() and ":" in target:
        path, _, function = target.rpartition(":")
    if is_notebook(path) and function is not None:
        raise UsageError(f"a notebook runs whole; leave out :{function}")
    code = translation.compiled(path) if is_notebook(path) else _compile(path)
    linecache.checkcache()  # the file may have changed since an earlier run in this process
    name = "__main__" if function is None else os.path.splitext(os.path.basename(path))[0]
    for root in code_of(path):
        patches.enter_context(counting_as_user_code(root))
    patches.set(sys, "argv", [path, *arguments])
    sys.path.insert(0, os.path.dirname(os.path.realpath(path)))

    def start() -> None:
        module = ModuleType(name)
        module.__file__ = code.co_filename
        patches.set_item(sys.modules, name, module)
        exec(with_probes(code), vars(module))
        if function is not None:
            _function_in(module, function, path)()
        elif _only_defines(code.co_filename) and (session := current_session()) is not None:
            help = f"name the function to call, as in {path}:main"
            message = f"{path} calls nothing"
            session.add("warning", "nothing-checked", message, help=help, location=Location())

    return (code.co_filename, partial(running.start, code)) if is_notebook(path) else (path, start)


def _only_defines(file: str) -> bool:
    """Whether a script is empty, or has functions and no top-level call at all."""
    body = parse_file(file).body
    functions = [node for node in body if isinstance(node, ast.FunctionDef)]
    rest = [node for node in body if not isinstance(node, (ast.FunctionDef, ast.ClassDef))]
    calls = any(isinstance(part, ast.Call) for node in rest for part in ast.walk(node))
    return (
        not calls and (bool(functions) or not body) and not any(f.decorator_list for f in functions)
    )


def _function_in(module: ModuleType, name: str, path: str) -> Callable[[], object]:
    if not hasattr(module, name):
        raise UsageError(f"{path} has no function {name!r}{did_you_mean(name, dir(module))}")
    function: Callable[[], object] = getattr(module, name)
    try:
        require_no_arguments(function, f"{path}:{name}")
    except ShapeSpecError as error:
        raise UsageError(str(error)) from None
    return function


def _compile(path: str) -> CodeType:
    try:
        with open(path, "rb") as file:
            source = file.read(_MAX_SCRIPT_BYTES + 1)
    except OSError as error:
        raise UsageError(f"can't read {path}: {error.strerror}") from None
    if len(source) > _MAX_SCRIPT_BYTES:
        raise UsageError(f"{path} is larger than {_MAX_SCRIPT_BYTES >> 20} MiB, so it is no script")
    if source.startswith((b"\xff\xfe", b"\xfe\xff")):
        raise UsageError(f"{path} is saved as UTF-16, which Python can't run; save it as UTF-8")
    try:
        return compile(source, os.path.abspath(path), "exec", dont_inherit=True)
    except SyntaxError as error:
        raise UsageError(f"{path}:{error.lineno or 1}: syntax error: {error.msg}") from None
    except (ValueError, RecursionError, MemoryError) as error:
        raise UsageError(f"{path} is not Python that can be compiled: {error}") from None


def _module_starter(name: str, arguments: Sequence[str], patches: Patches) -> _Program:
    sys.path.insert(0, os.getcwd())
    patches.set(sys, "argv", [name, *arguments])
    package, path = _locate(name)
    if path.endswith(".py"):
        _compile(path)
    patches.enter_context(counting_as_user_code(package))
    return path, lambda: runpy.run_module(name, run_name="__main__", alter_sys=True)


def _locate(name: str) -> tuple[str, str]:
    """A module's top package and its file, without importing it: that is for the dry run."""
    first, *rest = parts = name.split(".")
    spec = find_spec(first) if all(part.isidentifier() for part in parts) else None
    top = next(iter(spec.submodule_search_locations or ()), spec.origin) if spec else None
    for part in rest:
        spec = spec and PathFinder.find_spec(part, list(spec.submodule_search_locations or ()))
    if spec is not None and spec.submodule_search_locations is not None:
        spec = PathFinder.find_spec("__main__", list(spec.submodule_search_locations))
    if spec is None or spec.origin is None or top is None:
        raise UsageError(f"there is no runnable module named {name!r}")
    return top + os.sep * os.path.isdir(top), spec.origin


def _is_users_source(file: str) -> bool:
    return file.endswith(".py") and os.path.isabs(file) and is_user_file(file)
