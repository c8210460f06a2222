"""A pass means something, an error is the code's or its annotation's, and little is skipped."""

import resource
import signal
import sys
import textwrap

import pytest

from shapespec.cli.main import main
from shapespec.core.errors import UsageError
from tests.static.projects import check_in, marked_line, write

HEAD = """\
import itertools, time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Generic, NamedTuple, Protocol, TypeVar
import numpy as np
from jaxtyping import Bool, Float, Int
"""
ARRAYS = {
    "numpy": "Array, xp = np.ndarray, np\n",
    "jax": "import jax, jax.numpy as xp\nfrom jax import Array\n",
    "torch": "import torch, torch as xp\nfrom torch import Tensor as Array, nn\n",
}


@pytest.fixture
def check(tmp_path):
    def run(code, framework="numpy", settings="", **options):
        source = HEAD + ARRAYS[framework] + textwrap.dedent(code)
        write(tmp_path, {"model.py": source, "pyproject.toml": f"[tool.shapespec]\n{settings}"})
        return check_in(tmp_path, **options)

    return run


def statuses(report):
    return [each["status"] for each in report.checks]


def assert_only_the_fault(report, folder):
    assert [f.line for f in report.findings] == [marked_line(folder / "model.py")], str(report)
    assert report.status == "failed"


ATTENTION = """
    class Attention(nn.Module):
        def __init__(self, width: int = 32, heads: int = 4):
            super().__init__()
            self.heads, self.project = heads, nn.Linear(width, 2 * width)
        def forward(self, x: Float[Array, "length width"], keep: Bool[Array, "length"]):
            q, k = self.project(x).view(len(x), 2, self.heads, -1).unbind(1)
            return (q.transpose(0, 1) @ k{}.mT).masked_fill(~keep, 0)  # FAULT
"""


def test_a_length_that_works_at_one_size_is_a_fault(check, tmp_path):
    assert check(ATTENTION.format(".transpose(0, 1)"), "torch").status == "ok"
    report = check(ATTENTION.format(""), "torch")
    assert_only_the_fault(report, tmp_path)
    assert "only where length=4" in report.findings[0].help and "loose" not in report.checks[0]


LAYER = """
    class Layer:
        def __init__(self, n_channels: int = 8):
            self.w = np.ones((n_channels, 2))
        def f(self, x: Float[Array, "b {}"]) -> Float[Array, "b 2"]:
            y = x @ self.w
            return y{}
"""


def test_a_width_is_loose_unless_its_name_or_a_setting_ties_it(check):
    report = check(LAYER.format("d", ""))
    assert report.checks[0]["loose"] and 'x: Float[ndarray, "b 8"]' in report.findings[0].help
    assert check(LAYER.format("8", "")).status == "ok"
    assert check(LAYER.format("channel", "")).status == "ok"
    assert check(LAYER.format("d", ""), settings="given.d = 8").status == "ok"


def test_a_loose_annotation_hides_no_fault(check):
    report = check(LAYER.format("d", ".T"))
    assert len(report.findings) == 2 and "loose" not in report.checks[0]
    assert "float64[2, b]" in report.findings[1].help


def test_dims_that_must_agree_are_named(check):
    code = """
        def weigh(x: Float[Array, "t d"], steps: Float[Array, "{}"]):
            return (x[1:] - x[:-1]) * steps[:, None]
    """
    help = check(code.format("gaps")).findings[0].help
    assert "gaps=t-1" in help and 'steps: Float[ndarray, "t-1"]' in help
    assert check(code.format("t-1")).status == "ok"


def test_a_helpers_wrong_annotation_hides_no_fault_in_a_caller(check):
    report = check("""
        def total(x: Float[Array, "num states"]): return x.sum()
        def norm(x: Float[Array, "n"]) -> Float[Array, "n"]: return x / total(x)
        def rows(x: Float[Array, "b n"]) -> Float[Array, "b n"]:
            return np.stack([norm(row) for row in x], 1)
    """)
    assert [finding.message[:6] for finding in report.findings] == ["norm()", "rows()"]
    assert "annotation may be what is wrong" in report.findings[0].help


SHARE = """
    def good(x: Float[Array, "n"]): return x
    def text(x: Float[Array, "n"], name: str): return name.upper()
    def stub(x: Float[Array, "n"]): ...
"""


def test_the_share_and_its_floor(check):
    report = check(SHARE, settings="min-checked = 50")
    assert report.status == "ok" and report.summary.endswith("50% of 2 functions got a verdict")
    report = check(SHARE, settings="min-checked = 50.5")
    assert (report.status, report.findings[0].code) == ("failed", "too-few-checked")
    assert check(SHARE, settings="min-checked = 90", min_checked=0).status == "ok"


def test_the_floor_counts_a_file_that_cant_be_imported_and_no_baseline_holds_it(check, tmp_path):
    two = "def f(x: Float[Array, 'n']): return x\ndef g(x: Float[Array, 'n']): return x\n"
    write(tmp_path, {"other.py": HEAD + "import nobody_has_this\n" + two})
    report = check(SHARE, min_checked=30, baseline_file=tmp_path / "known.json", update=True)
    assert (report.percent_checked, [f.code for f in report.findings]) == (25, ["too-few-checked"])


@pytest.mark.parametrize(("text", "status"), [("50%", 0), ("51", 1), ("101", 2), ("nan", 2)])
def test_the_flag(check, tmp_path, monkeypatch, text, status):
    check(SHARE)
    monkeypatch.chdir(tmp_path)
    try:
        assert main(["check", "--min-checked", text]) == status
    except SystemExit as exit:
        assert exit.code == status


@pytest.mark.parametrize(
    "setting", ["min-checked = true", "max-seconds = 0", "max-memory = 'much'", "tests = ['no.py']"]
)
def test_a_bad_setting(check, setting):
    with pytest.raises(UsageError, match=setting.split()[0]):
        check(SHARE, settings=setting)


@pytest.mark.parametrize(
    ("body", "setting", "words"),
    [
        ("while True: pass", "max-seconds = 0.3", "more than 0.3 s"),
        ("time.sleep(60)", "max-seconds = 0.3", "more than 0.3 s"),
        pytest.param(
            "bytearray(1 << len(x) + 10)",
            "max-memory = '100MiB'",
            "MiB at d=24",
            marks=pytest.mark.skipif(sys.platform != "linux", reason="the limit is Linux's"),
        ),
    ],
)
def test_a_function_past_its_budget_is_skipped(check, body, setting, words):
    def state():
        return resource.getrlimit(resource.RLIMIT_DATA), signal.getsignal(signal.SIGALRM)

    before = state()
    code = f"def greedy(x: Float[Array, 'd']):\n    {body}\n"
    report = check(
        code + "def later(x: Float[Array, 'n']) -> Float[Array, '']: return x", settings=setting
    )
    assert statuses(report) == ["skipped", "failed"] and words in report.checks[0]["reason"]
    assert report.findings[0].code == "over-budget" and state() == before


@pytest.mark.parametrize("framework", ARRAYS)
def test_values_are_drawn(check, framework):
    code = """
        def picked(x: Float[Array, "n 3"], m: Bool[Array, "n"]) -> Float[Array, "k 3"]:
            return x[m]{0}
        def listed(x: Float[Array, "n 3"]) -> Float[np.ndarray, "n 3"]:
            return np.array(x.tolist()){0}
    """
    assert statuses(check(code.format(""), framework)) == ["checked"] * 2
    assert statuses(check(code.format(".T"), framework)) == ["failed"] * 2


@pytest.mark.parametrize("framework", ["jax", "torch"])
def test_a_check_of_values_is_passed(check, framework):
    code = """
        def f(p: Float[Array, "n 3"]) -> Float[Array, "n"]:
            assert xp.allclose(p.sum(1), xp.ones(()))
            return p.sum({})
    """
    assert [check(code.format(axis), framework).status for axis in (1, 0)] == ["ok", "failed"]


def test_values_that_do_not_suit_are_no_fault(check):
    report = check("""
        def rows(x: Float[Array, "n"], counts: Int[Array, "k"]) -> Float[Array, "n"]:
            return np.array(np.arange(len(counts) * 1.0).repeat(counts).tolist())
    """)
    assert statuses(report) == ["skipped"], str(report)


def test_ints_are_made_up_and_are_never_to_blame(check):
    report = check("""
        def tile(x: Float[Array, "b d"], times: int) -> Float[Array, "b wide"]:
            return np.tile(x, (1, times))
        def flips(x: Float[Array, "b d"], times: int) -> Float[Array, "b d"]:
            return x.T * times
        def split(x: Float[Array, "b d"], heads: int, width: int):
            return x.reshape(len(x), heads, width)
        def along(x: Float[Array, "b d"], axis: int) -> Float[Array, "b d"]:
            return x.cumsum(axis)
        def blank(x: Float[Array, "b"], height: int) -> Float[Array, "3 h"]:
            return np.zeros((height, 3))
    """)
    assert statuses(report) == ["checked", "failed", "skipped", "skipped", "failed"], str(report)


def test_a_value_that_is_never_used_is_not_needed(check):
    report = check("""
        T = TypeVar("T")
        @dataclass
        class Config:
            root: str
            width: int
        class Base(Generic[T]):
            def __init__(self, cfg: T): self.cfg = cfg
        class Reader(Base[Config]):
            def pad(self, x: Float[Array, "n"]) -> Float[Array, "n width"]:
                return np.zeros((len(x), self.cfg.width))
            def read(self) -> Float[Array, "n"]:
                try:
                    return np.load(self.cfg.root)
                except Exception:
                    return np.zeros(())
            def asks(self) -> Float[Array, "n"]:
                return np.zeros(2 if isinstance(self.cfg.root, str) else ())
    """)
    assert statuses(report) == ["checked", "skipped", "skipped"], str(report)
    assert 'root = "..."' in str(report)


@pytest.mark.parametrize("framework", ARRAYS)
def test_a_callable_gets_a_stand_in(check, framework):
    code = """
        class Colour(Protocol):
            def __call__(self, xy: Float[Array, "p 2"]) -> Float[Array, "p 4"]: ...
        Step = Callable[[Float[Array, "d"]], Float[Array, "d d"]]
        def alpha(xy: Float[Array, "n 2"], colour: Colour) -> Float[Array, "n"]:
            return colour(xy{0})[:, 3]
        def step(x: Float[Array, "b d"], f: Step | None = None) -> Float[Array, "b d"]:
            return x if f is None else x @ f(x{0}[0])
    """
    assert statuses(check(code.format(""), framework))[1:] == ["checked"] * 2
    assert statuses(check(code.format(".T"), framework))[1:] == ["failed"] * 2


def test_the_dims_of_fields_belong_to_an_instance(check):
    report = check("""
        class Series(NamedTuple):
            x: Float[Array, "n"]
            y: Float[Array, "n"]
            def pairs(self) -> Float[Array, "n 2"]: return np.stack([self.x, self.y])
        def tail(a: Series) -> Series: return Series(a.x[1:], a.y[1:])
        def torn(a: Series) -> Series: return Series(a.x[1:], a.y)
    """)
    assert statuses(report) == ["failed", "checked", "failed"], str(report)


def test_a_tree_may_hold_objects_in_place_of_its_arrays(check):
    code = """
        class Flags:
            trainable = True
        class Params(NamedTuple):
            w: Float[Array, "d"] | Flags
        def step(params: Params, flags: Params, grad: Float[Array, "b d"]) -> Params:
            return Params(params.w - grad.sum({})) if flags.w.trainable else params
    """
    assert [check(code.format(axis)).status for axis in (0, 1)] == ["ok", "failed"]


def test_annotations_and_defaults_that_we_once_tripped_over(check):
    code = """
        from gpu_only import Scorer
        def bare(x: Float[Array, "n"]) -> tuple[Float, Float]: return x.sum(), 0.5
        def default(x: Float[Array, "n"], w=torch.ones(2), scorer: Scorer = None): return x
        def union(x: Float[Array, "n"], scale: Iterable[float] | Float[Array, ""]): return x
        class Table(nn.Module):
            def __init__(self, rows: Float[Array, "n"]): super().__init__()
        def outer(x: Float[Array, "n"]):
            def inner(y: Float[Array, "n"]) -> Float[Array, "n"]: return y
            return inner(x)
    """
    assert statuses(check(code, "torch", "stubs = ['gpu_only']")) == ["checked"] * 6


def test_equinox_modules_are_built_by_their_constructors(check, tmp_path):
    pytest.importorskip("equinox")
    code = """
        import equinox as eqx
        class Scale(eqx.Module):
            w: Float[Array, "d"]
            def __init__(self, size): self.w = xp.ones(size)
        class Mlp(eqx.Module):
            before: Scale
            up: eqx.nn.Linear
            norm: eqx.nn.LayerNorm
            after: Scale
            def __init__(self, key: Array):
                self.before, self.after, self.norm = Scale(8), Scale(32), eqx.nn.LayerNorm(32)
                self.up = eqx.nn.Linear({}, key=key)
            @eqx.filter_jit
            def __call__(self, x: Float[Array, "8"]) -> Float[Array, "32"]:
                return self.norm(self.up(x * self.before.w)) * self.after.w  # FAULT
        def make(): return Mlp(jax.random.key(0))
    """
    for settings in ("", "given.Mlp.factory = 'model.py:make'"):
        report = check(code.format("8, 32"), "jax", settings)
        assert set(statuses(report)) == {"checked"}, str(report)
    assert_only_the_fault(check(code.format("32, 8"), "jax"), tmp_path)


def test_a_package_inside_a_namespace_package(tmp_path):
    net = HEAD + "from .parts import WIDTH\ndef f(x: Float[np.ndarray, 'n']): return x * WIDTH"
    files = {"__init__.py": "", "net.py": net, "parts.py": "from ..sizes import WIDTH"}
    write(tmp_path, {f"src/model/{k}": v for k, v in files.items()} | {"src/sizes.py": "WIDTH = 3"})
    assert statuses(check_in(tmp_path, "src")) == ["checked"]


def test_objects_come_from_the_projects_tests(check, tmp_path):
    test = """
        import numpy as np, pytest
        from model import Table
        @pytest.fixture
        def table(): return Table("rows")
        def test_it(table):
            table.apply({"w": np.ones((6, 2))}, np.ones((4, 6)))
            assert False
    """
    write(tmp_path, {"test_table.py": test})
    code = """
        class Table:
            def __init__(self, kind): self.kind = kind.upper()
            def apply(self, params, x: Float[Array, "b d"]) -> Float[Array, "b 2"]:
                return (x @ params["w"]){}  # FAULT
    """
    assert statuses(check(code.format(""))) == ["skipped"]
    report = check(code.format(""), settings="tests = ['test_table.py']")
    assert (report.status, statuses(report)) == ("ok", ["checked"]), str(report)
    assert_only_the_fault(check(code.format(".squeeze()"), settings="tests = ['.']"), tmp_path)
