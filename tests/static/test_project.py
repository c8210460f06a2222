import os
import sys
import textwrap
from pathlib import Path

import pytest

from shapespec.core.errors import UsageError
from tests.static.projects import check_in, check_source, marked_line, module, write

ROOT = Path(__file__).parents[2]
ROWS = 'Rows = Annotated[Array, Spec("float32[B, D]")]\n'
GOOD = module(ROWS + "def double(x: Rows) -> Rows:\n    return x * 2\n")
BAD = GOOD.replace("x * 2", "x.T")


def details(report):
    return {check["name"]: check.get("reason") or check["detail"] for check in report.checks}


def check_rows(folder, source, framework="numpy"):
    return check_source(folder, ROWS + textwrap.dedent(source), framework)


def test_the_summary_counts_and_gives_each_reason(tmp_path):
    report = check_rows(
        tmp_path,
        """
        def good(x: Rows) -> Rows: return x
        def bad(x: Rows) -> Rows: return x[0]
        def plain(n: int) -> int: raise SystemError
        def needs_text(x: Rows, n: str): return x[len(n):]
        def stub(x: Rows): ...
        def slow(x: Rows):  # shapespec: skip (reads a file)
            raise SystemError
        @checked(skip="needs a server")
        def remote(x: Rows): raise SystemError
        class Model:
            def __init__(self, path): self.w = np.load(path)
            def forward(self, x: Rows): return x * self.w
        def outer():
            def inner(x: Annotated[Array, Spec("int[B]")]): return x
        """,
    )
    assert (report.status, report.summary) == (
        "failed",
        "1 checked, 1 failed, 6 skipped; 28% of 7 functions got a verdict",
    )
    assert details(report) == {
        "good": "for all sizes",
        "bad": "fails at B=3, D=5",
        "needs_text": "the argument n has no spec or default, and is not given",
        "stub": "it has no body",
        "slow": "reads a file",
        "remote": "needs a server",
        "Model.forward": "building self needs path, which is not given",
        "inner": "it can't be reached from its module, so only calls to it are checked",
    }
    assert "remote: needs a server" in str(report)


@pytest.mark.parametrize("source", ["", "def stub(x: Rows): ..."])
def test_checking_nothing_is_not_a_pass(tmp_path, source):
    report = check_rows(tmp_path, source)
    assert (report.status, report.findings[0].code) == ("inconclusive", "nothing-checked")


@pytest.mark.parametrize("framework", ["numpy", "jax", "torch"])
def test_what_cannot_be_followed_is_inconclusive(tmp_path, framework):
    source = """
        def good(x: Rows) -> Rows: return x
        def head(x: Rows, n: Annotated[Array, Spec("int32[]")]) -> Rows:
            return x.reshape(int(n), -1)  # FAULT
    """
    report = check_rows(tmp_path, source, framework)
    assert (report.status, report.skipped) == ("inconclusive", 1), str(report)
    assert report.findings[0].line == marked_line(tmp_path / "model.py")


def test_ways_to_give_self_and_plain_arguments(tmp_path):
    source = """
        class Scale:
            def __init__(self, width, name): self.weight = np.ones(width, "float32")
            @checked(given={"self": lambda D: Scale(D, "")})
            def by_factory(self, x: Rows) -> Rows: return x * self.weight
            @checked(given={"width": 8, "name": "", "D": 8})
            def by_values(self, x: Rows) -> Rows: return x * self.weight
        @checked(given={"axis": 1, "fn": np.tanh, "table": lambda: {"k": 2}})
        def flip(x: Rows, axis: int, fn: Callable, table: dict) -> Rows:
            return np.flip(fn(x), axis) * table["k"]
        class Configured:
            def __init__(self, repeats): self.repeats = repeats
            def tile(self, x: Rows) -> Annotated[Array, Spec("float32[B*self.repeats, D]")]:
                return np.tile(x, (self.repeats, 1))
    """
    check_rows(tmp_path, source)
    write(tmp_path, {"pyproject.toml": "[tool.shapespec.given.Configured]\nrepeats = 2"})
    assert check_in(tmp_path).summary.startswith("4 checked, 0 failed, 0 skipped")


def test_a_dim_takes_the_size_of_a_constant_of_its_name(tmp_path):
    source = """
        D = 8
        class Net(nn.Module):
            def __init__(self):
                super().__init__()
                self.fc = nn.Linear(D, 4)
            def forward(self, x: Rows) -> Annotated[Array, Spec("float32[B, 4]")]:
                return self.fc(x)
            @torch.no_grad()
            def predict(self, x: Rows) -> Annotated[Array, Spec("float32[B, 4]")]:
                return self(x).copy_(self.fc.bias.add_(1))
    """
    report = check_rows(tmp_path, source, "torch")
    assert (report.status, report.checked) == ("ok", 2), str(report)
    assert "D=8" in report.assumptions[0]


def test_arguments_that_exclude_each_other(tmp_path):
    source = """
        def embed(ids: Rows | None = None, embeds: Rows | None = None) -> Rows:
            if (ids is None) == (embeds is None):
                raise ValueError("pass one")
            return ids if embeds is None else embeds{}
    """
    assert check_rows(tmp_path, source.format("")).status == "ok"
    assert check_rows(tmp_path, source.format(".T")).status == "failed"
    assert check_rows(tmp_path, source.replace("ids if", "ids.T if").format("")).status == "failed"


def test_keys_that_the_annotation_leaves_open(tmp_path):
    report = check_rows(tmp_path, "def ids(batch: dict[str, Rows]) -> Rows: return batch['ids']")
    assert "leave the keys of batch open" in details(report)["ids"]


def test_a_fault_in_a_callee_is_one_finding(tmp_path):
    source = """
        def flip(x: Rows) -> Rows:
            return x.T  # FAULT
        def careful(x: Rows) -> Rows:
            try:
                return flip(x)
            except Exception:
                return x
    """
    report = check_rows(tmp_path, source)
    assert [f.line for f in report.findings] == [marked_line(tmp_path / "model.py")]
    assert report.failed == 2


def test_streams_and_closures(tmp_path):
    source = """
        def endless(x: Rows) -> Iterator[Rows]:
            while True:
                yield x
        def lazy(rows: Iterator[Rows]) -> Iterator[Rows]:
            return (row.T for row in rows)
        async def later(rows: AsyncIterator[Rows]) -> AsyncIterator[Rows]:
            async for row in rows:
                yield row.T
        def outer(x: Rows):
            def inner(y: Rows) -> Rows:
                return y.T
            inner(x)
    """
    report = check_rows(tmp_path, source)
    lines = (tmp_path / "model.py").read_text().splitlines()
    blamed = [lines[finding.line - 1].split()[1] for finding in report.findings]
    assert (blamed, report.checked) == (["(row.T", "row.T", "y.T"], 1)


def test_a_bad_spec_is_a_finding_on_its_line(tmp_path):
    report = check_source(
        tmp_path, 'def f(x: Annotated[Array, Spec("flot[B]")]): return x  # FAULT'
    )
    (finding,) = report.findings
    assert (finding.code, finding.line) == ("contract", marked_line(tmp_path / "model.py"))


def test_only_files_that_may_hold_a_contract_are_imported(tmp_path):
    boom = "\nraise SystemError('imported')"
    write(
        tmp_path,
        {
            "pyproject.toml": '[tool.shapespec]\nexclude = ["legacy/", "*_old.py"]',
            "src/pkg/__init__.py": "from .kinds import *",
            "src/pkg/kinds.py": module(ROWS + "class Net: ..."),
            "src/pkg/ops.py": "from . import Rows\ndef double(x: Rows) -> Rows: return x * 2",
            "use.py": "import pkg.kinds as k\ndef half(x: 'k.Rows'): return x / 2",
            "space/inner/ops.py": "from ..kinds import Rows\ndef third(x: Rows): return x / 3",
            "space/kinds.py": module(ROWS),
            "train.py": "from pkg.kinds import Net\ndef fit(net: Net): ..." + boom,
            **dict.fromkeys(["legacy/a.py", "a_old.py", ".hidden/a.py", "env/a.py"], GOOD + boom),
            "env/pyvenv.cfg": "",
        },
    )
    report = check_in(tmp_path)
    assert (report.status, set(details(report))) == ("ok", {"double", "half", "third"})


def test_files_of_one_name_and_no_trace_afterwards(tmp_path):
    user = "from model import Rows, double\ndef use(x: Rows) -> Rows: return double(x)"
    files = {"a/model.py": GOOD, "b/model.py": BAD, "a/use.py": user, "b/use.py": user}
    write(
        tmp_path, files | {"a/json.py": GOOD, "a/my.file-1.py": GOOD + "import os; os.chdir('/')"}
    )
    before = list(sys.path), os.getcwd(), sys.gettrace()
    report = check_in(tmp_path, "a", "b")
    assert (report.checked, report.failed) == (4, 2), str(report)
    assert before == (sys.path, os.getcwd(), sys.gettrace())
    assert "model" not in sys.modules and not list(tmp_path.rglob("__pycache__"))


@pytest.mark.parametrize(
    ("line", "status", "words"),
    [
        ("1 / 0", "failed", "ZeroDivisionError"),
        ("def (", "failed", "SyntaxError"),
        ("raise SystemExit", "failed", "exits"),
        ("import a_package_that_nobody_has", "inconclusive", "No module named"),
    ],
)
def test_a_file_that_cannot_be_imported(tmp_path, line, status, words):
    write(tmp_path, {"good.py": GOOD, "broken.py": f"{GOOD}{line}  # FAULT"})
    report = check_in(tmp_path, ".")
    (finding,) = report.findings
    assert (report.status, report.checked) == (status, 1)
    assert words in finding.message and finding.line == marked_line(tmp_path / "broken.py")


def test_a_file_saved_on_windows(tmp_path):
    (tmp_path / "MODEL.PY").write_text(BAD, "utf-8-sig", newline="\r\n")
    assert [f.line for f in check_in(tmp_path, "MODEL.PY").findings] == [len(BAD.splitlines())]


@pytest.mark.parametrize(
    ("name", "words"), [("gone.py", "does not exist"), ("a.txt", "not a Python")]
)
def test_a_wrong_path(tmp_path, name, words):
    write(tmp_path, {"a.txt": ""})
    with pytest.raises(UsageError, match=words):
        check_in(tmp_path, name)


def test_our_own_package_and_examples():
    report = check_in(ROOT)
    assert report.status == "ok" and report.checked > 3, str(report)


def test_reading_a_value_is_a_fault_only_under_the_users_own_jit(tmp_path):
    source = """
        def eager(x: Rows): return x if x.sum() > 0 else -x
        @jax.jit
        def jitted(x: Rows): return x if x.sum() > 0 else -x
        def outer(x: Rows): return jax.jit(lambda y: float(y.sum()))(x)
    """
    report = check_rows(tmp_path, source, "jax")
    assert [check["status"] for check in report.checks] == ["checked", "failed", "failed"]


def test_jaxtyping_keys_and_a_config_with_defaults(tmp_path):
    source = """
        from jaxtyping import Float, PRNGKeyArray
        @dataclass
        class Config:
            width: int = 6
        class Noise:
            def __init__(self, config: Config): self.config = config
            def add(self, key: PRNGKeyArray, x: Float[Array, "b width"]) -> Float[Array, "b width"]:
                return x + jax.random.normal(key, (self.config.width,))
    """
    report = check_source(tmp_path, source, "jax")
    assert (report.status, report.checked) == ("ok", 1), str(report)


def test_the_users_files_are_not_overwritten(tmp_path):
    write(tmp_path, {"log.txt": "mine"})
    report = check_rows(tmp_path, "def log(x: Rows): open('log.txt', 'w').write(str(x.shape))")
    assert (report.checked, (tmp_path / "log.txt").read_text()) == (1, "mine")


def test_stubs_stand_in_for_modules_that_need_a_gpu(tmp_path):
    settings = '[tool.shapespec]\nstubs = ["gpu_kernels"]'
    write(tmp_path, {"pyproject.toml": settings, "model.py": GOOD + "import gpu_kernels"})
    assert check_in(tmp_path).status == "ok"


def test_a_backends_warning_is_passed_on_and_can_be_ignored(tmp_path):
    source = """
        def loss(x: Rows): return F.mse_loss(x[:, :1], x[:, 0])
    """
    report = check_rows(tmp_path, source, "torch")
    assert (report.status, [f.code for f in report.findings]) == ("ok", ["loss-broadcast"])
    write(tmp_path, {"pyproject.toml": '[tool.shapespec]\nignore = ["loss-broadcast"]'})
    assert check_in(tmp_path).findings == []


@pytest.mark.parametrize("framework", ["numpy", "torch"])
def test_a_contract_that_breaks_past_a_constant(tmp_path, framework):
    source = """
        LIMIT = 300
        def cuts(x: Rows) -> Rows: return x[:, -512:]
        def branches(x: Rows) -> Rows: return x[:, :LIMIT] if x.shape[1] > LIMIT else x
        def by_default(x: Rows, most=64) -> Rows: return x[:most]
        def bounded(x: Annotated[Array, Spec("float32[B, D<=512]")]) -> Rows: return x[:, :512]
        def scales(x: Rows) -> Rows: return x / 255
    """
    report = check_rows(tmp_path, source, framework)
    assert [check["status"] for check in report.checks[3:]] == ["checked", "checked"]
    assert [*details(report).values()][:3] == ["fails at D=513", "fails at D=301", "fails at B=65"]


def test_a_decorator_without_wraps_hides_nothing(tmp_path):
    source = """
        def timed(function):
            def wrapper(*args, **kwargs): return function(*args, **kwargs)
            return wrapper
        @timed
        @timed
        def bad(x: Rows) -> Rows: return x.T
        class Model:
            @timed
            def good(self, x: Rows) -> Rows: return x
    """
    report = check_rows(tmp_path, source)
    assert details(report) == {"bad": "fails at B=3, D=5", "Model.good": "for all sizes"}


def test_an_inner_function_is_a_skip_however_it_spells_its_spec(tmp_path):
    source = """
        from jaxtyping import Float
        def outer():
            def by_alias(x: list[Rows]): ...
            def by_jaxtyping(x: Float[Array, "b"]): ...
            def plain(x: Array, n: np.int32): ...
    """
    assert list(details(check_rows(tmp_path, source))) == ["by_alias", "by_jaxtyping"]


def test_an_int_that_a_jaxtyping_result_names_is_a_size(tmp_path):
    source = """
        from jaxtyping import Bool, Float
        def good(n: int) -> Bool[Array, "n n"]: return torch.ones(n, n).tril().bool()
        def bad(n: int) -> Bool[Array, "n n"]: return torch.ones(n, n).tril()
        def axis(x: Float[Array, "b dim"], dim: int) -> Float[Array, "b dim"]: return x.softmax(dim)
    """
    report = check_rows(tmp_path, source, "torch")
    assert [check["status"] for check in report.checks] == ["checked", "failed", "skipped"]


def test_a_real_table_is_followed_and_its_helpers_are_checked(tmp_path):
    report = check_rows(
        tmp_path,
        """
        import numpy
        TABLE = numpy.ones(9, "float32")
        def good(x: Rows) -> Rows: return TABLE[x.argsort() % 9]
        def outer(x: Rows) -> Rows:
            def inner(y: Rows) -> Rows: return TABLE[y.argmax(0) % 9]
            return x + inner(x)
        """,
    )
    assert [check["status"] for check in report.checks if "good" in check["name"]] == ["checked"]
    assert [finding.code for finding in report.findings] == ["contract"]
