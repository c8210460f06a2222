"""The processes that a job starts itself. Python ones are dry-run too; the others are listed.

A forked child goes on in its parent's session. A new interpreter finds `startup/sitecustomize.py`
on its `PYTHONPATH` and the run's settings in its environment, also behind a shell or a Makefile.
One that escapes this is refused where we see it start, and else killed when it loads a framework.
"""

from __future__ import annotations

import json
import os
import re
import shlex
import signal
import subprocess
import sys
import threading
import time
from _thread import start_new_thread
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from types import ModuleType
from typing import Any, NoReturn

from shapespec.core.errors import UnsupportedError
from shapespec.report.locations import user_location
from shapespec.run.driver import watchdog
from shapespec.run.driver.launching.lines import is_launcher
from shapespec.run.driver.launching.search_path import STAND_INS, STARTUP, is_python, with_stand_ins
from shapespec.run.isolation import journal
from shapespec.run.isolation.guard import files_of
from shapespec.run.isolation.holding import Holding, redacted
from shapespec.run.isolation.interrupts import Interrupts
from shapespec.run.isolation.programs import NOTHING, Programs, system, words_of
from shapespec.run.isolation.progress import Heartbeat
from shapespec.run.job.verdict import record_error
from shapespec.run.kernel import processes
from shapespec.run.kernel.mailbox import ENDED, Mailbox
from shapespec.run.kernel.patches import Patches
from shapespec.run.kernel.session import Session, StopRun
from shapespec.run.ranks.outcomes import outcome_of, post_child_outcome

RUN_VARIABLE = "SHAPESPEC_RUN"
SETTINGS = "settings"  # in the scratch folder

Original = Callable[..., Any]

# These options make Python skip `sitecustomize`.
_ISOLATED = re.compile(r"(?:^|[\s/;&|(])python[\d.]*['\"]?(?:\s+-[bBdiOPqsuv]+)*\s+-[a-zA-Z]*[IES]")
_IDLE_SECONDS_AFTER_STOP, _BUSY_SECONDS = 1.0, 60.0
_POPEN_PARAMETERS = ("args", "bufsize", "executable", "stdin", "stdout", "stderr", "preexec_fn")
_POPEN_PARAMETERS += ("close_fds", "shell", "cwd", "env")  # type: ignore[assignment]
_MAX_COMMAND = 120


class Children:
    def __init__(self, session: Session, interrupts: Interrupts, settings: object) -> None:
        self._session, self._interrupts, self._settings = session, interrupts, settings
        self._folder = files_of(session).policy.folder
        self._journal = journal.Journal(self._folder)
        self._programs, self._holding = Programs(session), session.extension(Holding)
        self._started: set[int] = set()
        self._not_awaited: set[int] = set()
        self._forks: set[int] = set()  # they have not become other programs
        self._is_watching = False
        self._ended = threading.Event()
        self._at_fork: int | None = None  # the operations until then, in a forked child
        self._inherited: Mailbox | None = None
        session.patches.callback(self._ended.set)
        session.patches.callback(self.kill)
        interrupts.on_stop.append(self.kill)

    def install(self, *, owns_process: bool) -> None:
        patches = self._session.patches
        if owns_process:  # for C code that starts programs
            os.environ.update(self._environment(os.environ))
        patches.wrap(subprocess.Popen, "__init__", self._popen)
        patches.wrap(os, "_exit", self._exit)
        for name, around in (
            ("system", lambda _, command: system(command)),
            ("fork", self._fork),
            ("kill", self._kill),
            ("killpg", self._kill),
            ("execv", self._replace_process),
            ("execve", self._replace_process),
            ("posix_spawn", self._spawn),
            ("posix_spawnp", self._spawn),
        ):
            if hasattr(os, name) and os.name == "posix":
                patches.wrap(os, name, around)
        patches.when_imported("multiprocessing.process", self._follow_targets)
        patches.when_imported("multiprocessing.managers", self._fork_managers)
        patches.when_imported("multiprocessing.util", self._follow_spawns)
        if not owns_process and "multiprocessing.forkserver" in sys.modules:
            # A server from before the run would fork children that know nothing of it.
            module = sys.modules["multiprocessing.forkserver"]
            patches.set(
                module, "connect_to_new_process", module.ForkServer().connect_to_new_process
            )

    def finish(self) -> None:
        """Wait for Python children that the job has left running, for as long as they work."""
        session, started = self._session, time.monotonic()
        if not self._started:
            return
        is_over = session.stopped or session.raised
        patience = _IDLE_SECONDS_AFTER_STOP if is_over else watchdog.IDLE_SECONDS
        idle = watchdog.Idleness()
        while waited := self._followed().keys() - self._not_awaited:
            is_overdue = time.monotonic() - started > _BUSY_SECONDS
            if idle.seconds(self._alive()) > patience or is_overdue:
                working = {pid for (pid,) in journal.entries_of(self._folder, "abstract")}
                if is_overdue and waited & working:
                    session.add("warning", "timeout", "a child process was still at work")
                return
            time.sleep(watchdog.WATCH_SECONDS / 4)

    def kill(self) -> None:
        def victims() -> list[int]:
            found = list(self._alive())
            for pid in found:
                self._journal.add("signalled", pid)
            return found

        if self._started:
            processes.kill_all(victims)

    def leave_if_forked(self, status: int) -> None:
        """A forked child must not go on into the code that started the job."""
        if self._at_fork is not None:
            processes.flush_streams()
            os._exit(status)

    def _alive(self) -> dict[int, processes.Process]:
        """Those that we started, with their descendants."""
        entries = journal.entries_of(self._folder, "child")
        indirect = [pid for pid, starter in entries if starter == os.getpid()]
        if not any(map(processes.may_exist, (*self._started, *indirect))):
            return {}
        everyone = processes.running()
        roots = {
            p for p in list(self._started) if p in everyone and everyone[p].parent == os.getpid()
        }
        found = {pid: everyone[pid] for pid in roots} | processes.below(roots, everyone)
        # One that a shell left in the background has a new parent, and still our environment.
        for pid in indirect:
            is_orphan = pid in everyone and pid not in found
            if is_orphan and os.fsencode(self._folder) in processes.proc_file(pid, "environ"):
                found[pid] = everyone[pid]
        return found

    def _followed(self) -> dict[int, processes.Process]:
        """With those that are still starting up."""
        known = {pid for pid, _ in journal.entries_of(self._folder, "child")}
        return {
            pid: process
            for pid, process in self._alive().items()
            if pid in known or _may_be_interpreter(pid)
        }

    def _environment(self, base: Mapping[Any, Any]) -> dict[str, str]:
        variables = {os.fsdecode(name): os.fsdecode(value) for name, value in base.items()}
        path = [p for p in variables.get("PYTHONPATH", "").split(os.pathsep) if p and p != STARTUP]
        if not journal.read(self._folder, SETTINGS):
            journal.post(self._folder, SETTINGS, self._settings)
        settings = {"folder": self._folder, "line": user_location(), "starter": os.getpid()}
        return variables | {
            RUN_VARIABLE: json.dumps(settings),
            "PYTHONPATH": os.pathsep.join([STARTUP, *path]),
        }

    def _environment_of(self, command: Any, given: Mapping[Any, Any] | None) -> dict[str, str]:
        variables = self._environment(os.environ if given is None else given)
        if not isinstance(command, str) and any(map(is_python, words_of(command)[:1])):
            return variables
        return with_stand_ins(variables, self._folder, is_command=False)

    def _admit(self, command: Any, *, shell: bool = False, is_read: bool = False) -> Any:
        """List a program, refuse a Python that can't be followed, and return what to run.

        That is None for a program that is held back.
        """
        is_text = isinstance(command, (str, bytes, os.PathLike))
        if not (words := words_of(command)):
            return command
        is_script = shell or (os.path.basename(words[0]).endswith("sh") and "-c" in words)
        text = " ".join(words) if is_script else shlex.join(words)
        if _ISOLATED.search(text if is_script else " ".join(words[:4])):
            self._refuse(text, "Python's options -I, -E and -S keep shapespec out")
        if shell or not (is_python(words[0]) or is_launcher(words[0]) or words[0] in STAND_INS):
            if self._programs.holds_back(words, text, is_read=is_read):
                return None
            self._journal.add("program", redacted(text))
        else:
            self._journal.add("python")
        files_of(self._session).share()
        if not is_script and os.path.basename(words[0]) != "env":
            return command
        # `PYTHONPATH=. python train.py` would drop our folder.
        ours = (shlex.quote(STARTUP) if is_script else STARTUP) + os.pathsep
        words = [re.sub(r"(?<![\w$])PYTHONPATH=", lambda found: found[0] + ours, w) for w in words]
        return words[0] if is_text else words

    def _refuse(self, command: str, reason: str) -> NoReturn:
        message = f"`{command[:_MAX_COMMAND]}` was not started: {reason}"
        self._session.give_up(UnsupportedError(message), "dry-run that command by itself")

    def _notice(self, pid: int) -> None:
        self._started.add(pid)
        if not self._is_watching:
            self._is_watching = True
            job = self._folder, self._interrupts, self._ended, self._has_programs, self._alive
            start_new_thread(watchdog.watch, job)

    def _has_programs(self) -> bool:
        return any(map(processes.may_exist, self._started - self._forks))

    def _popen(self, original: Original, process: Any, /, *args: Any, **kwargs: Any) -> None:
        kwargs |= dict(zip(_POPEN_PARAMETERS, args, strict=False))
        if len(args) > len(_POPEN_PARAMETERS) or "args" not in kwargs:
            raise TypeError("pass Popen its command, and the options after `env` by name")
        shell, is_read = bool(kwargs.get("shell")), kwargs.get("stdout") == subprocess.PIPE
        is_list = not isinstance(kwargs["args"], str | bytes | os.PathLike)
        command = list(kwargs["args"]) if is_list else kwargs["args"]
        kwargs["args"] = self._admit(command, shell=shell, is_read=is_read)
        if kwargs["args"] is None:
            kwargs |= {"args": NOTHING, "executable": None}
        given = kwargs.get("env")
        kwargs["env"] = self._environment_of(command, given)
        self._programs.start(lambda: original(process, **kwargs))
        self._programs.note_start(process.pid, " ".join(words_of(command)))
        self._notice(process.pid)

    def _spawn(self, original: Original, path: Any, argv: Any, env: Any, **options: Any) -> int:
        if sys._getframe(2).f_globals.get("__name__") == "subprocess":
            return int(original(path, argv, env, **options))
        given = self._as_admitted(path, argv, env)
        self._notice(pid := self._programs.start(lambda: original(*given, **options)))
        self._programs.note_start(pid, " ".join(words_of(argv)))
        return int(pid)

    def _as_admitted(self, path: Any, argv: Any, env: Any) -> tuple[Any, Any, Any]:
        admitted, env = self._admit(argv), self._environment_of(argv, env)
        return (NOTHING, [NOTHING], env) if admitted is None else (path, admitted, env)

    def _replace_process(self, original: Original, path: Any, argv: Any, env: Any = None) -> None:
        """The job goes on as a child, since this process still has to report."""
        os.stat(path)  # `execvp` tries each folder of the PATH in turn
        processes.flush_streams()
        executable = os.path.abspath(path)
        if self._at_fork is not None and self._holding.policy.network != "programs":
            given = self._as_admitted(path, argv, env)
            self._journal.add("signalled", os.getpid())  # it owes no outcome now
            self._journal.add("unguarded", os.getpid())
            getattr(os.execve, "__wrapped__", os.execve)(*given)
        raise SystemExit(subprocess.call(argv, executable=executable, env=env, close_fds=False))

    def _kill(self, original: Original, pid: int, number: int) -> None:
        is_ours = pid in (os.getpid(), *self._started) or self._holding.roster.has(abs(pid))
        if number and not is_ours and (pid == -1 or processes.may_exist(abs(pid))):
            self._holding.hold(f"signal {number} to the process {pid}", None)
            return
        ends_itself = pid == os.getpid() and number == signal.SIGKILL
        if ends_itself and self._started and journal.entries_of(self._folder, "gone"):
            reason = "stopped as it killed itself after a child had ended"
            if threading.get_ident() == self._session.owner[1]:
                self._session.stop(reason)
            self._interrupts.stop(reason)
            return
        if number and pid != os.getpid():
            self._journal.add("signalled", pid)
        original(pid, number)

    def _fork(self, original: Original) -> int:
        files_of(self._session).share()
        parent = os.getpid()
        if pid := original():
            self._forks.add(pid)
            self._notice(pid)
            return int(pid)
        self._at_fork, self._started, self._is_watching = self._session.budget.ops, set(), False
        self._session.patches.spared_threads.clear()
        self._interrupts.hand_back()
        files_of(self._session).has_abstract_arrays = False
        self._journal.add("child", os.getpid(), parent)
        self._inherited = self._session.mailbox
        Heartbeat(self._session, self._folder, None)
        return 0

    def _exit(self, original: Original, status: int) -> None:
        if self._at_fork is not None:
            if self._session.mailbox is not None and self._session.mailbox is not self._inherited:
                self._session.mailbox.post(ENDED)
            if self._session.budget.ops > self._at_fork:
                self._session.finish()
            self._report()
        original(status)

    def _report(self) -> None:
        outcome = outcome_of(self._session)
        details = {"operations": self._session.budget.ops - (self._at_fork or 0)}
        outcome.report = replace(outcome.report, details=outcome.report.details | details)
        if self._session.mailbox is self._inherited:  # a loader's worker is no rank of its own
            outcome.world = None
        post_child_outcome(self._folder, outcome)

    def _follow_targets(self, module: ModuleType) -> None:
        """`multiprocessing` prints a child's error and tells nobody."""
        session = self._session

        def bootstrap(original: Original, process: Any, *args: Any, **kwargs: Any) -> Any:
            run = process.run

            def run_and_record() -> None:
                try:
                    run()
                except StopRun:
                    pass
                except Exception as error:
                    record_error(session, error)
                    self._report()
                    raise

            process.run = run_and_record
            return original(process, *args, **kwargs)

        def start(original: Original, process: Any) -> None:
            original(process)
            if process.daemon:
                self._not_awaited.add(process.pid)

        session.patches.wrap(module.BaseProcess, "_bootstrap", bootstrap)
        session.patches.wrap(module.BaseProcess, "start", start)

    def _fork_managers(self, module: ModuleType) -> None:
        """A spawned manager imports the whole job again. One rank shows whether that works."""

        def build(original: Original, manager: Any, /, *args: Any, **kwargs: Any) -> None:
            mailbox = self._session.mailbox
            is_shown = mailbox is not None and self._session.rank != min(mailbox.ranks)
            if is_shown and type(manager) is module.SyncManager and "ctx" in kwargs:
                kwargs["ctx"] = kwargs["ctx"] and kwargs["ctx"].get_context("fork")
            original(manager, *args, **kwargs)

        self._session.patches.wrap(module.BaseManager, "__init__", build)

    def _follow_spawns(self, module: ModuleType) -> None:
        def spawn(original: Original, path: Any, argv: Sequence[Any], descriptors: Any) -> int:
            command = " ".join(map(os.fsdecode, argv))
            if "multiprocessing.resource_tracker" in command:
                return int(original(path, argv, descriptors))
            self._admit(argv)
            with Patches() as patches:
                for name, value in self._environment(os.environ).items():
                    patches.set_item(os.environ, name, value)
                self._notice(pid := original(path, argv, descriptors))
            if "multiprocessing.forkserver" in command:
                self._not_awaited.add(pid)
            return int(pid)

        if hasattr(module, "spawnv_passfds"):
            self._session.patches.wrap(module, "spawnv_passfds", spawn)


def _may_be_interpreter(pid: int) -> bool:
    """On Linux, a process has no command line while it is becoming another program."""
    program = processes.program_of(pid)
    return is_python(program) if program else sys.platform == "linux"
