"""The direction of imports, what importing costs, and the public surface."""

import ast
import inspect
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import shapespec
import shapespec.contracts
import shapespec.tokens
from shapespec import integrations
from shapespec.cli.main import build_parser

PACKAGE = Path(shapespec.__file__).parent
LAYERS = ["core", "report", "contracts", "run", "analyses", "shapes", "static", "tokens", "cli"]
RUN_LAYERS = [
    *("kernel", "job", "isolation", "values", "axes", "torch", "jax"),
    *("loaders", "skipping", "keeping", "ranks", "driver"),
]
# Any layer may use these registries, though not the modules that they find.
REGISTRIES = {"shapespec.analyses", "shapespec.integrations", "shapespec.integrations.catalog"}
PLAIN_WORDS = {"attr", "datasets", "kernels"}  # which also name libraries
USER_RULES = "shapespec.shapes.rules"


def sources(package):
    return {path: ast.parse(path.read_text()) for path in (PACKAGE / package).rglob("*.py")}


def imports_of(package):
    imported = set()
    for node in (node for tree in sources(package).values() for node in ast.walk(tree)):
        if isinstance(node, ast.ImportFrom):
            imported |= {f"{node.module}.{alias.name}" for alias in node.names}
        elif isinstance(node, ast.Import):
            imported |= {alias.name for alias in node.names}
    return imported


@pytest.mark.parametrize("layer", LAYERS)
def test_imports_point_up_the_layers(layer):
    """So an engine knows no analysis, and nothing knows an integration."""
    imported = {name for name in imports_of(layer) - REGISTRIES if not name.startswith(USER_RULES)}
    ours = {name.split(".")[1] for name in imported if name.startswith("shapespec.")}
    assert ours and ours <= {*LAYERS[: LAYERS.index(layer) + 1], "__version__"}


@pytest.mark.parametrize("layer", RUN_LAYERS)
def test_imports_point_up_the_layers_of_the_dry_run(layer):
    """Also those inside a function, or under `TYPE_CHECKING`."""
    imported = (name.split(".") for name in imports_of(f"run/{layer}"))
    ours = {parts[2] for parts in imported if parts[:2] == ["shapespec", "run"]}
    other_engine = {"jax": {"torch"}}.get(layer, set())
    assert ours and ours <= set(RUN_LAYERS[: RUN_LAYERS.index(layer) + 1]) - other_engine


def test_every_module_of_the_dry_run_is_in_a_layer():
    names = {path.stem for path in (PACKAGE / "run").iterdir()} - {"__init__", "__pycache__"}
    assert names == set(RUN_LAYERS)


def test_no_module_imports_an_analysis():
    imported = imports_of("")
    assert [name for name in imported if name.startswith("shapespec.analyses.")] == []


def test_generic_code_names_no_library_but_numpy_jax_and_torch():
    """`tokens` and `shapespec inspect` read file formats, which are named after libraries."""
    known = {*integrations.libraries(), *integrations.catalog.NEED_A_GPU, "pandas", "tqdm"}
    library = re.compile(rf"(?<![\w.])({'|'.join(known - PLAIN_WORDS)})\b", re.IGNORECASE)
    paths = [path for layer in set(LAYERS) - {"tokens"} for path in sources(layer)]
    named = {(path.name, name) for path in paths for name in library.findall(path.read_text())}
    assert named == {("inspect.py", "litdata")}


def test_an_integration_is_loaded_only_with_its_library():
    code = "import shapespec, sys; shapespec.dry_run(lambda: None); print(*sys.modules)"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    modules = set(done.stdout.split())
    loaded = {
        name for name in integrations.libraries() if f"shapespec.integrations.{name}" in modules
    }
    assert "shapespec.integrations" in modules and loaded <= modules


def test_only_the_budget_counts_steps():
    counters = {"steps", "backwards", "ops"}
    counting = {
        path.name
        for package in ("run", "analyses", "integrations")
        for path, tree in sources(package).items()
        for node in ast.walk(tree)
        if isinstance(node, ast.AugAssign) and getattr(node.target, "attr", None) in counters
    }
    assert counting == {"budget.py"}


def test_a_public_class_of_the_dry_run_has_a_name_of_its_own():
    nodes = (node for tree in sources("run").values() for node in tree.body)
    names = [node.name for node in nodes if isinstance(node, ast.ClassDef) and node.name[0] != "_"]
    assert {name for name in names if names.count(name) > 1} == set()


@pytest.mark.parametrize(
    ("mechanism", "files"),
    [
        (r"sys\.settrace", {"tracing.py", "tracebacks.py"}),  # the latter only makes a frame
        # One watches it. The others divert a file, and fill the holes of a made-up one.
        (r'wrap\(\w+, "open"', {"open_files.py", "file_hooks.py", "spec_files.py"}),
    ],
)
def test_the_job_is_observed_in_one_way(mechanism, files):
    paths = PACKAGE.rglob("*.py")
    assert {path.name for path in paths if re.search(mechanism, path.read_text())} == files


def test_no_table_is_keyed_by_a_torch_operator_s_name():
    by_name = re.compile(r"operator\.(name|overload) (==|!=|in|not in) |[\[(]operator\.name[\])]")
    # The operators of c10d have no objects in a build without it.
    files = sources("run/torch").keys() - sources("run/torch/distributed").keys()
    assert [path.name for path in files if by_name.search(path.read_text())] == []


def test_deleting_an_analysis_removes_only_its_warning(tmp_path):
    shutil.copytree(PACKAGE, tmp_path / "shapespec")
    (tmp_path / "shapespec" / "analyses" / "float_mask.py").unlink()
    (tmp_path / "job.py").write_text(
        "import shapespec, torch, torch.nn.functional as F\n"
        "def job():\n"
        "    x = torch.nn.Linear(4, 4)(torch.ones(1, 1, 4, 4))\n"
        "    F.scaled_dot_product_attention(x, x, x, torch.ones(4, 4).tril())\n"
        "    (x[0, 0, :, :1] - torch.ones(4)).mean()\n"
        "print(*(finding.code for finding in shapespec.dry_run(job).findings))"
    )
    done = subprocess.run([sys.executable, "job.py"], cwd=tmp_path, capture_output=True, text=True)
    assert done.stdout.split() == ["loss-broadcast"], done.stderr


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
