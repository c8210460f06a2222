"""What `get_ipython()` returns in a dry run: the shell that carries out a notebook's magics."""

from __future__ import annotations

import os
import re
import runpy
import shlex
import shutil
import subprocess
import sys
from contextlib import suppress
from types import SimpleNamespace
from typing import Any

from shapespec.core.errors import UsageError
from shapespec.integrations import catalog
from shapespec.report.locations import user_frame
from shapespec.run.driver.launching.search_path import with_stand_ins
from shapespec.run.driver.notebooks.translation import compiled, run_cells
from shapespec.run.isolation.guard import files_of
from shapespec.run.kernel.patches import Patches
from shapespec.run.kernel.processes import flush_streams
from shapespec.run.kernel.session import Diagnosis, Session

# The start of a command that installs or removes packages, with whatever leads up to its verb.
_INSTALLS = re.compile(
    r"""(?<![^\s;&|("'])(sudo\s+(-\S+\s+)*(\w+=\S*\s+)*)?"""
    r"""(["']?[^\s;&|("']*python[\d.]*["']?\s+(-\w\s+)*-m\s*|([^\s;&|("']*/)?uv\s+)?"""
    r"""([^\s;&|("']*/)?(pip[\dx.]*|uv|poetry|conda|(micro)?mamba|apt(-get)?|yum|dnf|brew|npm)"""
    r"""(\s+-\S+)*\s+((env|tool)\s+)?(install|uninstall|update|upgrade|remove|add|sync|create)\b"""
    r"""|(?<![^\s;&|("'])[^\s;&|("']*python[\d.]*\s+setup\.py\s+(install|develop)\b"""
)
_FIELD = re.compile(
    r"\{\{|\}\}|\$\$|(?<!\$)\{([^{}]+)\}"
    r"|\$([A-Za-z_][\w.]*)(?=[^']*(?:'[^']*'[^']*)*$)"  # but not between single quotes
)
_PROGRAMS = (
    *("pip", "conda", "mamba", "micromamba", "uv"),
    *("ls", "cat", "cp", "mv", "rm", "mkdir", "rmdir"),
)
_ONLY_SHOW = (
    *("matplotlib", "config", "load_ext", "reload_ext", "autoreload", "aimport", "tensorboard"),
    *("html", "HTML", "markdown", "latex", "svg", "javascript", "js", "who", "whos", "watermark"),
)


class Lines(list[str]):
    """What `x = !command` gives."""

    s = property(" ".join)
    n = property("\n".join)


class Shell:
    def __init__(self, session: Session) -> None:
        self._session, self._has_skipped_install = session, False
        self.user_ns: dict[str, Any] = {}
        self._last_folder = os.getcwd()
        session.explain_with(self._explain)

    def system(self, command: str) -> None:
        """As in Jupyter, a command that fails does not stop the notebook."""
        self.user_ns["_exit_code"] = self._run(self._expanded(command)).returncode

    def getoutput(self, command: str) -> Lines:
        done = self._run(self._expanded(command), stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
        return Lines(done.stdout.decode(errors="replace").splitlines())

    def captured(self) -> SimpleNamespace:
        return SimpleNamespace(stdout="", stderr="", outputs=[], show=lambda: None)

    def run_line_magic(self, name: str, arguments: str) -> object:
        if name in _PROGRAMS:
            self.system(f"{name} {arguments}")
        elif name in ("sx", "system"):
            return self.getoutput(arguments)
        elif name in ("env", "set_env"):
            return _environment(self._expanded(arguments))
        elif name == "pwd":
            return os.getcwd()
        elif name == "cd":
            self._change_folder(self._expanded(arguments))
        elif name == "run":
            self._run_file(shlex.split(self._expanded(arguments)))
        else:
            self._leave_out(f"%{name}")
        return None

    def run_cell_magic(self, name: str, arguments: str, body: str) -> None:
        words = shlex.split(self._expanded(arguments))
        if name == "script" and words:
            name, *words = words
        if name in ("writefile", "file") and words:
            mode = "a" if {"-a", "--append"} & {*words} else "w"
            with open(os.path.expanduser(words[-1]), mode, encoding="utf-8") as file:
                file.write(body.removesuffix("\n") + "\n")
        elif name in ("bash", "sh", "shell", "system", "sx", "!"):
            given = words[words.index("-s") + 1 :] if "-s" in words else []
            done = self._run(f"set -- {shlex.join(given)}; {body}" if given else body)
            if name in ("bash", "sh", "shell") and "--no-raise-error" not in words:
                done.check_returncode()
        elif name in ("python", "python3"):
            subprocess.run([sys.executable, "-c", body], check=True)
        else:
            self._leave_out(f"%%{name}")

    def _run(self, command: str, **options: Any) -> subprocess.CompletedProcess[bytes]:
        command, count = _INSTALLS.subn("true", command)
        if count:
            self._has_skipped_install = True
            self._session.assume("nothing was installed; the packages that are here were used")
        flush_streams()
        scratch = files_of(self._session).policy.folder
        options["env"] = with_stand_ins(dict(os.environ), scratch, is_command=True)
        options["stdin"] = subprocess.DEVNULL
        return subprocess.run(command, shell=True, executable=shutil.which("bash"), **options)

    def _expanded(self, text: str) -> str:
        """`{expression}` and `$name` are Python's where they can be, and else the shell's."""
        frame = user_frame()

        def value(field: re.Match[str]) -> str:
            if not (code := field[1] or field[2]):
                return field[0][0]
            with suppress(Exception):
                return str(eval(f'f"""{{{code}}}"""', self.user_ns, frame and frame.f_locals))
            return field[0]

        return _FIELD.sub(value, text)

    def _change_folder(self, arguments: str) -> None:
        folder = arguments.strip().removeprefix("-q").strip().strip("'\"").replace("\\ ", " ")
        here = os.getcwd()
        try:
            os.chdir(self._last_folder if folder == "-" else os.path.expanduser(folder or "~"))
            self._last_folder = here
        except OSError as error:  # Jupyter prints it, and goes on
            self._session.assume(f"%cd stayed where it was: {error}")

    def _run_file(self, words: list[str]) -> None:
        options = []
        while words and words[0].startswith("-"):
            options.append(words.pop(0))
        if not words:
            raise UsageError("%run names no file")
        known = self.user_ns if "-i" in options else None
        with Patches() as patches:
            patches.set(sys, "argv", words)
            patches.set(sys, "path", [os.path.dirname(os.path.abspath(words[0])), *sys.path])
            try:
                if "-m" in options:
                    names = runpy.run_module(words[0], known, "__main__", alter_sys=True)
                elif words[0].lower().endswith(".ipynb"):
                    return run_cells(compiled(words[0]), self.user_ns)
                else:
                    file = (
                        words[0]
                        if os.path.exists(words[0])
                        else f"{words[0].removesuffix('.py')}.py"
                    )
                    names = runpy.run_path(os.path.abspath(file), known, "__main__")
            except SystemExit as error:
                if error.code not in (None, 0):
                    raise
                return None
        self.user_ns.update({k: value for k, value in names.items() if not k.startswith("__")})
        return None

    def _leave_out(self, magic: str) -> None:
        if magic.lstrip("%") not in _ONLY_SHOW:
            self._session.assume(f"{magic} was not run")

    def _explain(self, error: BaseException) -> Diagnosis | None:
        if not isinstance(error, ModuleNotFoundError):
            return None
        if str(error.name).partition(".")[0] in catalog.COME_WITH_NOTEBOOKS:
            message = f"{error.name} comes with the notebook's server, and is not installed here"
        elif self._has_skipped_install:
            message = f"{error.name} is not installed here, and a dry run installs nothing"
        else:
            return None
        return Diagnosis("unsupported", message, help=f"install it, or pass --stub {error.name}")


def _environment(arguments: str) -> object:
    if not arguments.strip():
        return dict(os.environ)
    name, *value = re.split("=" if "=" in arguments else r"\s+", arguments.strip(), maxsplit=1)
    if not value:
        return os.environ.get(name)
    os.environ[name.strip()] = value[0].strip()
    return None
