"""The direction of imports, what importing costs, and the public surface."""

import ast
import inspect
import re
import subprocess
import sys
from pathlib import Path

import pytest

import shapespec
import shapespec.contracts
import shapespec.tokens
from shapespec.cli.main import build_parser

PACKAGE = Path(shapespec.__file__).parent
LAYERS = ["core", "report", "contracts", "run", "shapes", "static", "tokens", "cli"]
# Any layer may ask the integrations, and the engines look up the rules that users register.
ANYWHERE = ("shapespec.integrations", "shapespec.shapes.rules")


@pytest.mark.parametrize("layer", LAYERS)
def test_imports_point_up_the_layers(layer):
    imported = set()
    for path in (PACKAGE / layer).rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom):
                imported |= {f"{node.module}.{alias.name}" for alias in node.names}
            elif isinstance(node, ast.Import):
                imported |= {alias.name for alias in node.names}
    imported = {name for name in imported if not name.startswith(ANYWHERE)}
    ours = {name.split(".")[1] for name in imported if name.startswith("shapespec.")}
    assert layer in ours and ours <= {*LAYERS[: LAYERS.index(layer) + 1], "__version__"}


@pytest.mark.parametrize(
    "code",
    [
        "from shapespec import *; from shapespec.tokens import *",
        "from shapespec import dry_run; dry_run(lambda: None)",
        *(
            f"from shapespec.cli.main import main\ntry: main({words})\nexcept SystemExit: pass"
            for words in (["--help"], ["run", "--help"], ["check", "-h"], ["inspect", "-h"])
        ),
    ],
)
def test_no_framework_is_loaded_until_it_is_used(code):
    check = "\nimport sys; print(sorted({'jax', 'torch', 'rich'} & set(sys.modules)))"
    done = subprocess.run([sys.executable, "-c", code + check], capture_output=True, text=True)
    assert done.stdout.splitlines()[-1] == "[]", done.stderr


def surface():
    lines = []
    for module in (shapespec, shapespec.contracts, shapespec.tokens):
        for name in module.__all__:
            value = getattr(module, name)
            takes_arguments = not (isinstance(value, type) and issubclass(value, (dict, Exception)))
            signature = inspect.signature(value) if takes_arguments else inspect.Signature()
            parameters = [
                parameter.replace(annotation=parameter.empty, default=_default(parameter))
                for parameter in signature.parameters.values()
            ]
            lines.append(f"{module.__name__}.{name}{inspect.Signature(parameters)}")
    (commands,) = (action.choices for action in build_parser()._actions if action.choices)
    for name, command in commands.items():
        flags = [flag for action in command._actions for flag in action.option_strings]
        lines.append(f"shapespec {name} {' '.join(flags)}")
    return lines


def _default(parameter):
    plain = isinstance(parameter.default, (int, str, tuple, type(None)))
    return parameter.default if plain or parameter.default is parameter.empty else ...


def test_the_public_surface_is_pinned():
    """Names and flags are kept for good: add lines to the file, and never change one."""
    assert surface() == Path(__file__).with_name("public_surface.txt").read_text().splitlines()


def test_every_public_name_and_flag_is_in_the_api_page():
    page = (PACKAGE.parent / "docs" / "api.md").read_text()
    names = [*shapespec.__all__, *shapespec.contracts.__all__, *shapespec.tokens.__all__]
    flags = set(re.findall(r"--[a-z-]+", " ".join(surface()))) - {"--help"}
    assert [word for word in (*names, *flags) if f"`{word}" not in page] == []
