"""Importing the user's files, and leaving no trace of them afterwards."""

from __future__ import annotations

import contextlib
import importlib
import importlib.util
import linecache
import sys
from collections.abc import Iterator, Sequence
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType

from shapespec.core.objects import own_attributes
from shapespec.report.locations import is_user_file
from shapespec.run.driver.stubs import install_stubs
from shapespec.run.kernel.patches import Patches


class Workspace:
    """The modules under one root. Two roots may each have a `model.py` of their own."""

    def __init__(self, root: Path, search: Sequence[Path], stubs: Sequence[str]) -> None:
        self.root, self._stubs = root, stubs
        self._folders = [str(folder) for folder in dict.fromkeys([root, *search])]
        self._modules: dict[str, ModuleType] = {}
        self._beside: dict[Path, ModuleType] = {}

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        with Patches() as patches:
            patches.callback(sys.path.__setitem__, slice(None), sys.path[:])
            sys.path[:0] = self._folders
            patches.set(sys, "argv", sys.argv[:1])  # ours are not for the code's own parser
            patches.set(sys, "dont_write_bytecode", True)
            patches.enter_context(contextlib.redirect_stdout(sys.stderr))  # stdout may be JSON
            patches.enter_context(contextlib.chdir(Path.cwd()))
            patches.callback(self._shelve, set(sys.modules))
            for name, module in self._modules.items():
                patches.set_item(sys.modules, name, module)
            if self._stubs:
                install_stubs(patches, self._stubs)
            importlib.invalidate_caches()
            yield

    def load(self, file: Path) -> ModuleType:
        """Import a file. Call this inside the workspace's `with` block."""
        linecache.checkcache(str(file))
        parts = file.relative_to(self.root).with_suffix("").parts
        name = ".".join(parts[:-1] if parts[-1] == "__init__" and len(parts) > 1 else parts)
        if self._leads_to(name, file):
            return importlib.import_module(name)
        # The name is taken, as with a `tokenize.py` of the user's, or is none, as with `a.b.py`.
        name = f"_shapespec_checked_{'_'.join(parts).replace('.', '_')}"
        if getattr(sys.modules.get(name), "__file__", None) == str(file):
            return sys.modules[name]
        spec = importlib.util.spec_from_loader(name, SourceFileLoader(name, str(file)))
        assert spec is not None and spec.loader is not None
        module = sys.modules[name] = importlib.util.module_from_spec(spec)
        module.__file__ = str(file)
        spec.loader.exec_module(module)
        return module

    def load_beside(self, file: Path, root: Path) -> ModuleType:
        """Import a file of another root into this workspace, once."""
        if file not in self._beside:
            # The checked module may have imported it, under a longer name than its root gives.
            for module in list(sys.modules.values()):
                if own_attributes(module).get("__file__") == str(file):
                    return self._beside.setdefault(file, module)
            self._folders += {str(root)} - set(self._folders)
            sys.path.append(str(root))
            self._beside[file] = Workspace(root, [], []).load(file)
        return self._beside[file]

    def _leads_to(self, name: str, file: Path) -> bool:
        top = name.partition(".")[0]
        try:
            spec = importlib.util.find_spec(top)
        except (ImportError, ValueError):
            return False
        if spec is None or file.suffix != ".py" or "." in file.stem:
            return False
        places = [*(spec.submodule_search_locations or ()), *filter(None, [spec.origin])]
        return any(file.is_relative_to(Path(place).resolve()) for place in places)

    def _shelve(self, before: set[str]) -> None:
        fresh = {name: sys.modules[name] for name in sys.modules.keys() - before}
        for name in [name for name, module in fresh.items() if self._owns(module)]:
            self._modules[name] = sys.modules.pop(name)

    def _owns(self, module: object) -> bool:
        names = getattr(module, "__dict__", {})
        file = names.get("__file__")
        if file is None and type(names.get("__path__")).__name__ == "_NamespacePath":
            with contextlib.suppress(KeyError):  # its parent may be gone
                file = next((f"{place}/__init__.py" for place in names["__path__"]), None)
        if not isinstance(file, str) or not file.endswith(".py"):
            return False
        return is_user_file(file) and any(map(Path(file).is_relative_to, self._folders))
