"""The `[tool.shapespec]` table of `pyproject.toml`."""

from __future__ import annotations

import difflib
import math
import re
import shlex
import tomllib
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NoReturn

from shapespec.core.errors import ShapeSpecError, UsageError
from shapespec.report.codes import CODES, SILENCEABLE
from shapespec.report.gpus import FLOP_DTYPES, GPUS, Gpu, find_gpu
from shapespec.report.sizes import parse_size

MAX_BYTES = 4 << 20
_KEYS = (
    "allow-hosts",
    "data",
    "exclude",
    "given",
    "gpu",
    "gpus",
    "ignore",
    "loaders",
    "lock",
    "max-memory",
    "max-seconds",
    "min-checked",
    "paths",
    "scripts",
    "stubs",
    "tests",
)
_GPU_KEYS = ("like", "name", "memory", "capability", "multiprocessors", "bandwidth", "flops")
_LOADER_KEYS = ("target", "name", "full")
_SCRIPT_KEYS = ("target", "name", "args", "steps", "ranks", "gpu")


@dataclass(frozen=True)
class Loader:
    """`target` is `file.py:name` or `module:name`: a loader, or a function that makes one."""

    name: str
    target: str
    full: bool = False


@dataclass(frozen=True)
class Script:
    name: str
    target: str
    args: tuple[str, ...] = ()
    steps: int = 20
    ranks: int | None = None  # None: as the launch line says, or one
    gpu: str | None = None

    @property
    def source(self) -> str:
        """The target, or the script that a launch line starts."""
        is_own_module = self.target.startswith("-m ") and not self.target.endswith(
            (".run", ".launch")
        )
        words = () if is_own_module else (self.target, *self.args)
        scripts = (word for word in words if re.fullmatch(r"(?i)[^=]*\.py(:\w+)?", word))
        return next(scripts, self.target)


@dataclass(frozen=True)
class Settings:
    """`file` is None without a `pyproject.toml`. Paths are relative to its folder."""

    ignore: tuple[str, ...] = ()
    stubs: tuple[str, ...] = ()
    allow_hosts: tuple[str, ...] = ()
    paths: tuple[str, ...] = ()
    exclude: tuple[str, ...] = ()
    lock: str = "shapespec.lock"
    loaders: tuple[Loader, ...] = ()
    scripts: tuple[Script, ...] = ()
    given: Mapping[str, Any] = field(default_factory=dict)
    file: Path | None = None
    gpu: str | None = None
    gpus: Mapping[str, Gpu] = field(default_factory=dict)
    data: Mapping[str, str] | tuple[str, ...] = ()  # a table, or texts as for `--data`
    tests: tuple[str, ...] = ()
    min_checked: float = 0  # in percent
    max_seconds: float = 120  # for the check of one function, as is the memory
    max_memory: int = 2 << 30

    @property
    def root(self) -> Path:
        return self.file.parent if self.file else Path.cwd()


def load_settings(start: Path | None = None) -> Settings:
    """The settings of the nearest `pyproject.toml` at or above a folder."""
    folder = (start or Path.cwd()).resolve()
    files = (parent / "pyproject.toml" for parent in (folder, *folder.parents))
    file = next((file for file in files if file.is_file()), None)
    if file is None:
        return Settings()
    tools = _Table(_read(file), "", file).table("tool")
    near = [key for key in tools.entries if key.lower().translate(_NO_DASHES) == "shapespec"]
    if near and "shapespec" not in near:
        tools.fail(f"has {near[0]!r}; did you mean 'shapespec'?")
    return _settings(tools.table("shapespec"))


def did_you_mean(word: str, choices: Collection[str]) -> str:
    close = difflib.get_close_matches(word[:100].lower(), choices, n=1)
    close = close or difflib.get_close_matches(word[:100], choices, n=1)
    return f"; did you mean {close[0]!r}?" if close else ""


def read_text(file: Path) -> str:
    """A small text file, in any encoding that editors and PowerShell mark at its start."""
    try:
        with open(file, "rb") as stream:
            data = stream.read(MAX_BYTES + 1)
        if len(data) > MAX_BYTES:
            raise UsageError(f"can't read {file}: it is larger than {MAX_BYTES >> 20} MiB")
        text = data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
    except OSError as error:
        raise UsageError(f"can't read {file}: {error.strerror}") from None
    except UnicodeError as error:
        raise UsageError(f"can't read {file}: save it as UTF-8 ({error})") from None
    return text.replace("\r\n", "\n").replace("\r", "\n")


_NO_DASHES = str.maketrans("", "", "-_ ")


def _read(file: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(read_text(file))
    except ValueError as error:
        raise UsageError(f"can't read {file}: {error}") from None
    except RecursionError:
        raise UsageError(f"can't read {file}: it is nested too deep") from None


@dataclass(frozen=True)
class _Table:
    entries: dict[str, Any]
    name: str
    file: Path

    def fail(self, problem: str, key: str = "") -> NoReturn:
        raise UsageError(f"{self.file}: {f'{self.name}.{key}'.strip('.')} {problem}")

    def allow(self, keys: Collection[str]) -> None:
        for key in self.entries:
            if key not in keys:
                hint = did_you_mean(key, keys) or f"; the keys are {', '.join(sorted(keys))}"
                self.fail(f"has the unknown key {key!r}{hint}")

    def get(self, key: str, default: object, kind: str) -> Any:
        value = self.entries.get(key, default)
        if type(value) is not type(default):
            self.fail(f"must be {kind}, got {value!r:.80}", key)
        return value

    def table(self, key: str) -> _Table:
        return _Table(self.get(key, {}, "a table"), f"{self.name}.{key}".strip("."), self.file)

    def text(self, key: str, default: str = "") -> str:
        text: str = self.get(key, default, "a string").strip()
        if not text or "\0" in text:
            self.fail("needs a value", key)
        return text

    def texts(self, key: str) -> tuple[str, ...]:
        value = self.entries.get(key, [])
        items = [value] if isinstance(value, str) else value
        if not isinstance(items, list) or not all(isinstance(item, str) for item in items):
            self.fail(f"must be a list of strings, got {value!r:.80}", key)
        return tuple(item.strip() for item in items)

    def count(self, key: str, default: int) -> int:
        number: int = self.get(key, default, "a whole number")
        if number < 1:
            self.fail(f"must be at least 1, got {number}", key)
        return number

    def number(self, key: str, default: float) -> float:
        value = self.entries.get(key, default)
        if type(value) not in (int, float) or not 0 < value < math.inf:
            self.fail(f"must be a number above 0, got {value!r:.80}", key)
        return float(value)

    def percent(self, key: str) -> float:
        value = self.entries.get(key, 0)
        if type(value) not in (int, float) or not 0 <= value <= 100:
            self.fail(f"must be a number from 0 to 100, got {value!r:.80}", key)
        return float(value)

    def size(self, key: str, default: int) -> int:
        try:
            return parse_size(self.entries.get(key, default))
        except ShapeSpecError as error:
            self.fail(f"is no size: {error}", key)

    def card(self, key: str, own: Mapping[str, Gpu]) -> str | None:
        if key not in self.entries:
            return None
        name = self.text(key)
        try:
            find_gpu(name, own)
        except UsageError as error:
            self.fail(f"names an {error}", key)
        return name

    def words(self, key: str) -> list[str]:
        value = self.entries.get(key, [])
        try:
            words = shlex.split(value) if isinstance(value, str) else value
        except ValueError as error:
            self.fail(f"can't be split into words: {error}", key)
        if not isinstance(words, list) or any(type(w) not in (str, int, float) for w in words):
            self.fail(f"must be a list of strings, got {value!r:.80}", key)
        return list(map(str, words))

    def pipelines(self, key: str, keys: Collection[str]) -> dict[str, _Table]:
        """A table by name or a list, of targets or of tables with a target."""
        listed = self.entries.get(key, {})
        listed = [listed] if isinstance(listed, str) else listed
        if not isinstance(listed, (dict, list)):
            self.fail(f'must be a table such as {{ train = "file.py:name" }}, got {listed!r}', key)
        found = {}
        for label, entry in listed.items() if isinstance(listed, dict) else enumerate(listed):
            entries = entry if isinstance(entry, dict) else {"target": entry}
            table = _Table(entries, f"{self.name}.{key}.{label}", self.file)
            table.allow(keys)
            target = table.text("target")
            name = table.text("name", label if isinstance(label, str) else target)
            if name in found:
                self.fail(f"has {name!r} twice; give each its own name", key)
            found[name] = table
        return found


def _settings(table: _Table) -> Settings:
    table.allow(_KEYS)
    ignore = tuple(code.lower() for code in table.texts("ignore"))
    for code in ignore:
        if code not in SILENCEABLE:
            hint = (
                "; only warnings can be ignored"
                if code in CODES
                else did_you_mean(code, SILENCEABLE)
            )
            table.fail(f"has {code!r}, which is not a warning{hint}", "ignore")
    for module in table.texts("stubs"):
        if not all(part.isidentifier() for part in module.split(".")):
            table.fail(f"has {module!r}, which is not a module's name as it is imported", "stubs")
    loaders = table.pipelines("loaders", _LOADER_KEYS)
    scripts = table.pipelines("scripts", _SCRIPT_KEYS)
    cards = table.table("gpus")
    gpus = {name: _gpu(name, cards.table(name)) for name in cards.entries}
    return Settings(
        ignore=ignore,
        stubs=table.texts("stubs"),
        allow_hosts=table.texts("allow-hosts"),
        paths=table.texts("paths"),
        exclude=table.texts("exclude"),
        lock=table.text("lock", Settings.lock),
        loaders=tuple(_loader(name, entry) for name, entry in loaders.items()),
        scripts=tuple(_script(name, entry, gpus) for name, entry in scripts.items()),
        given=table.table("given").entries,
        file=table.file,
        gpu=table.card("gpu", gpus),
        gpus=gpus,
        data=_data(table),
        tests=table.texts("tests"),
        min_checked=table.percent("min-checked"),
        max_seconds=table.number("max-seconds", Settings.max_seconds),
        max_memory=table.size("max-memory", Settings.max_memory),
    )


def _data(table: _Table) -> Mapping[str, str] | tuple[str, ...]:
    if not isinstance(table.entries.get("data"), dict):
        return table.texts("data")
    paths = table.table("data")
    return {path: paths.text(path) for path in paths.entries}


def _gpu(name: str, table: _Table) -> Gpu:
    """What the table leaves out is as on the card that it is `like`."""
    table.allow(_GPU_KEYS)
    like = table.card("like", {})
    if like is None and not {"memory", "capability"} <= table.entries.keys():
        table.fail('needs memory and capability, or a known card as in like = "a100"')
    base, flops = find_gpu(like, {}) if like else GPUS["a100"], table.table("flops")
    flops.allow(FLOP_DTYPES)
    memory = table.size("memory", base.memory)
    given = table.entries.get("capability", base.capability)
    text = ".".join(map(str, given)) if isinstance(given, list | tuple) else str(given)
    if not (digits := re.fullmatch(r"([0-9]{1,2})\.([0-9])", text)):
        table.fail(f'must look like "8.9", got {given!r:.80}', "capability")
    return replace(
        base,
        name=table.text("name", name),
        memory=memory,
        capability=(int(digits[1]), int(digits[2])),
        multiprocessors=table.count("multiprocessors", base.multiprocessors),
        bandwidth=table.number("bandwidth", base.bandwidth),
        flops={**(base.flops if like else {}), **{d: flops.number(d, 1) for d in flops.entries}},
    )


def _loader(name: str, table: _Table) -> Loader:
    source, _, attribute = table.text("target").rpartition(":")
    if not source or not all(part.isidentifier() for part in attribute.split(".")):
        table.fail(f"must look like file.py:name or module:name, got {table.text('target')!r}")
    return Loader(name, table.text("target"), table.get("full", False, "true or false"))


def _script(name: str, table: _Table, gpus: Mapping[str, Gpu]) -> Script:
    """A target may be a whole command line, such as `torchrun --nproc_per_node 2 train.py`."""
    words = table.words("target")
    has_options = len(words) > 1 and words[1].startswith("-") and words[1] != "-m"
    words = words[1:] if words[:1] in (["python"], ["python3"]) and not has_options else words
    length = 2 if words[:1] == ["-m"] else 1
    if len(words) < length:
        table.fail("must look like train.py, train.py:main or -m package.module")
    args = words[length + 1 :] if words[length : length + 1] == ["--"] else words[length:]
    return Script(
        name,
        " ".join(words[:length]),
        (*args, *table.words("args")),
        table.count("steps", Script.steps),
        table.count("ranks", 1) if "ranks" in table.entries else None,
        table.card("gpu", gpus),
    )
