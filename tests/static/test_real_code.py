"""Building the objects that real code needs, and what a pass then means."""

import json
import textwrap
from pathlib import Path

import pytest

from shapespec.cli.main import main

HEAD = """\
from dataclasses import dataclass
from typing import Literal
import numpy as np, torch
from jaxtyping import Float, Int
from torch import Tensor, nn
"""
MLP = """
@dataclass
class Config:
    width: int
    inner: int = 48
class Mlp(nn.Module):
    def __init__(self, settings{hint}):
        super().__init__()
        self.up = nn.Linear(settings.width, settings.inner)
        self.down = nn.Linear(settings.inner, settings.width)
    def forward(self, x: Float[Tensor, "b width"]) -> Float[Tensor, "b width"]:
        return {body}  # here
def make(width=32):
    return Config(width)
"""
RIGHT, SWAPPED = "self.down(self.up(x))", "self.up(self.down(x))"


@pytest.fixture
def check(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def run(code=None, settings="", *words):
        if code is not None:
            Path("model.py").write_text(HEAD + textwrap.dedent(code))
        Path("pyproject.toml").write_text(settings)
        Path("r.json").write_text("{}")
        status = main(["check", "--json", "r.json", *words])
        printed = capsys.readouterr()
        return json.loads(Path("r.json").read_text()) | {"exit": status, "text": "".join(printed)}

    return run


def assert_fails_here(report):
    assert report["exit"] == 1, report["text"]
    lines = [Path(f["file"]).read_text().splitlines()[f["line"] - 1] for f in report["findings"]]
    assert all("# here" in line for line in lines), report["text"]


def assert_checked(report, count):
    assert (report["exit"], report["checked"], report["skipped"]) == (0, count, 0), report["text"]


@pytest.mark.parametrize(
    ("hint", "given"),
    [
        (": Config", "settings = { width = 32 }"),
        (": 'dict | Config'", "Mlp = { settings = { width = 32 } }"),
        ("", "settings = { width = 32, inner = 48 }"),
        ("", 'settings = { factory = "model.py:make" }\nunused = { factory = "no.py:such" }'),
        (": Config", 'settings = { factory = "model:make", width = 16 }'),
    ],
)
def test_given_tables_and_factories(hint, given, check):
    settings = f"[tool.shapespec.given]\n{given}"
    assert_checked(check(MLP.format(hint=hint, body=RIGHT), settings), 1)
    assert_fails_here(check(MLP.format(hint=hint, body=SWAPPED), settings))


@pytest.mark.parametrize(
    ("given", "why"),
    [
        ("{ widht = 32 }", "'widht'"),
        ("{ inner = 32 }", "needs width"),
        ('{ factory = "other.py:make" }', "no file"),
        ('{ factory = "model.py:mak" }', "did you mean 'make'"),
        ('{ factory = "model.py:make", width = 1, depth = 2 }', "'depth'"),
        ('{ factory = "builtins:divmod" }', "can't be built"),
    ],
)
def test_a_value_that_cant_be_built_is_an_error(given, why, check):
    code = MLP.format(hint=": Config", body=RIGHT)
    report = check(code, f"[tool.shapespec.given]\nsettings = {given}")
    assert report["exit"] == 2 and why in report["text"] and "given.settings" in report["text"]


def test_the_summary_has_the_setting_to_paste(check):
    report = check(MLP.format(hint="", body=RIGHT))
    assert 'settings = { factory = "tests/tiny.py:make_settings" }  # 1 function' in report["text"]


@pytest.mark.parametrize("settings", ["Config(32)", "Namespace(width=32, inner=48)"])
def test_an_object_that_a_script_builds_serves_all_its_methods(settings, check):
    Path("train.py").write_text(
        f"from argparse import Namespace\nfrom model import *\nmodel = Mlp({settings})\n"
        "model.first(torch.ones(4, 32), 3)\n"
    )
    more = """    def first(self, x: Float[Tensor, "b width"], count) -> Float[Tensor, "b 3"]:
        return x[:, :count]
def make("""
    scripts = '[tool.shapespec]\nscripts = ["train.py"]'
    assert_checked(check(MLP.format(hint="", body=RIGHT).replace("def make(", more), scripts), 3)
    squeezed = MLP.format(hint="", body=RIGHT + ".squeeze()").replace("def make(", more)
    assert_fails_here(check(squeezed, scripts))


FAULTS = {
    "a dim is not refitted": """
        class Mlp(nn.Module):
            def __init__(self, d: int = 32, inner: int = 48):
                super().__init__()
                self.up, self.down = nn.Linear(d, inner), nn.Linear(inner, d)
            def forward(self, x: Float[Tensor, "b d"]) -> Float[Tensor, "b d"]:
                return self.up(self.down(x))  # here
    """,
    "a length does not take the width": """
        class Norm(nn.Module):
            def __init__(self, d: int = 32):
                super().__init__()
                self.norm = nn.LayerNorm(d)
            def forward(self, x: Float[Tensor, "b t h d"]) -> Float[Tensor, "b t h d"]:
                return self.norm(x.transpose(1, 3)).transpose(1, 3)  # here
    """,
    "a result has the object's size": """
        class Head(nn.Module):
            def __init__(self, classes: int = 10):
                super().__init__()
                self.out = nn.Linear(8, classes + 1)
            def forward(self, x: Float[Tensor, "b 8"]) -> Float[Tensor, "b classes"]:
                return self.out(x)  # here
    """,
    "a constructor": """
        class Rope:
            def __init__(self):
                self.table = np.arange(64.0) * np.arange(8.0)  # here
            def f(self, x: Float[np.ndarray, "64 8"]) -> Float[np.ndarray, "64 8"]:
                return x * self.table
    """,
    "a local": """
        def f(x: Float[np.ndarray, "b t d"]) -> Float[np.ndarray, "b t d"]:
            scale: Float[np.ndarray, "b t 1"] = x.mean(1, keepdims=True)  # here
            return x / scale
    """,
    "an attribute": """
        class Bias:
            def __init__(self, d: int = 4):
                self.b: Float[Tensor, "d 1"] = torch.zeros(1, d)  # here
            def f(self, x: Float[Tensor, "n d"]) -> Float[Tensor, "n d"]:
                return x + self.b
    """,
    "a defaulted bool": """
        def f(x: Float[Tensor, "b t"], flip: bool = False) -> Float[Tensor, "b t"]:
            return x.T if flip else x  # here
    """,
    "a defaulted literal": """
        def f(x: Float[Tensor, "b t"], how: Literal["sum", "max"] = "sum") -> Float[Tensor, "b"]:
            return x.sum(1) if how == "sum" else x.amax(0)  # here
    """,
    "a branch on a mask": """
        def f(x: Float[Tensor, "b t"], mask: Int[Tensor, "b t"]) -> Float[Tensor, "b t"]:
            return x if mask.all() else x.T  # here
    """,
}
CORRECT = {
    "a helper": """
        def project(x: Float[np.ndarray, "b i"], w: Float[np.ndarray, "i o"]):
            return x @ w
        class Layer:
            def __init__(self, d=32):
                self.w = np.zeros((d, d))
            def f(self, x: Float[np.ndarray, "b d"]) -> Float[np.ndarray, "b d"]:
                return project(x, self.w)
    """,
    "a local that grows": """
        def grow(x: Float[Tensor, "b t"]) -> Float[Tensor, "b t+2"]:
            for _ in range(2):
                x: Float[Tensor, "b length"] = torch.cat([x, x[:, :1]], 1)
            return x
        def refuse(x: Float[Tensor, "b"], other: bool = False) -> Float[Tensor, "b"]:
            assert (
                not other
            )
            return x
    """,
    "a union of frameworks": """
        import jax
        from flax import nnx
        Array = jax.Array | Tensor
        class Layer(nnx.Module):
            def __init__(self, streams: nnx.Rngs):
                self.a = nnx.Linear(8, 8, rngs=streams)
                assert isinstance(self.a.kernel[...], jax.core.Tracer)
            def __call__(self, x: Float[Array, "b 8"]) -> Float[Array, "b 8"]:
                return self.a(x)
        def noise(x: Float[jax.Array, "b"], key) -> Float[jax.Array, "b"]:
            return x + jax.random.normal(key, x.shape)
    """,
}


@pytest.mark.parametrize("code", FAULTS.values(), ids=FAULTS)
def test_found(code, check):
    assert_fails_here(check(code))


@pytest.mark.parametrize("code", CORRECT.values(), ids=CORRECT)
def test_correct(code, check):
    assert_checked(check(code), 2)


def test_an_equinox_module_gets_its_key(check):
    pytest.importorskip("equinox")
    code = """
        import equinox as eqx, jax
        from jaxtyping import Array, PRNGKeyArray
        class Layer(eqx.Module):
            a: eqx.nn.Linear
            def __init__(self, d: int = 8, *, seed: PRNGKeyArray):
                self.a = eqx.nn.Linear(d, d, key=seed)
            def __call__(self, x: Float[Array, "t d"]) -> Float[Array, "t d"]:
                return jax.vmap(self.a)(x).T  # here
    """
    assert_fails_here(check(code))
    assert check(code.replace(".T", ""))["exit"] == 0


def test_no_path_is_made_up(check):
    code = """
        import os, pathlib
        def load(path: pathlib.Path | str) -> Float[np.ndarray, "n"]:
            os.makedirs(f"{path}_cache")
    """
    report = check(code)
    assert (
        report["skipped"] == 1
        and 'path = "..."' in report["text"]
        and not [*Path().glob("*_cache")]
    )


def test_an_object_that_is_set_up_for_something_else_is_skipped_and_a_typo_is_not(check):
    code = """
        class Layer:
            def __init__(self, rotary=False):
                if rotary:
                    self.table = np.ones(4)
            def f(self, x: Float[np.ndarray, "4"]) -> Float[np.ndarray, "4"]:
                return x * self.{}  # here
    """
    assert check(code.format("table"))["skipped"] == 1
    assert_fails_here(check(code.format("tabel")))


def faulty(name):
    return f'def {name}(x: Float[Tensor, "b t"]) -> Float[Tensor, "b t"]:\n    return x.T\n'


def test_a_baseline_fails_only_on_new_findings(check):
    Path("shapespec.lock").write_text(lock := '{"version": 1, "batches": {}}')
    assert check(faulty("old"), "", "--baseline", "known.json")["exit"] == 2
    assert check(faulty("old"), "", "--baseline", "known.json", "--update")["exit"] == 0
    assert json.loads(Path("known.json").read_text())["version"] == 1
    assert Path("shapespec.lock").read_text() == lock
    assert check("\n\n" + faulty("old"), "", "--baseline", "known.json")["exit"] == 0
    report = check(faulty("old") + faulty("new"), "", "--baseline", "known.json")
    assert [finding["message"][:5] for finding in report["findings"]] == ["new()"]


def test_updating_some_checks_keeps_the_rest_of_a_baseline(check):
    code = faulty("first") + faulty("second").replace("x.T", "x.mT")
    for name in ("first", "SEC*"):
        report = check(code, "", "--baseline", "known.json", "--update", "-k", name)
        assert len(report["checks"]) == 1
    assert check(code, "", "--baseline", "known.json")["baseline"] == {"known": 2, "gone": 0}
    assert check(code, "", "-k", "third")["exit"] == 3


@pytest.mark.parametrize("text", ["{", '{"version": 2}', '{"version": 1, "findings": [1]}'])
def test_a_damaged_baseline_is_left_as_it_is(text, check):
    Path("known.json").write_text(text)
    assert check(faulty("old"), "", "--baseline", "known.json", "--update")["exit"] == 2
    assert Path("known.json").read_text() == text


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_baseline_as_editors_save_it(encoding, check):
    check(faulty("old"), "", "--baseline", "known.json", "--update")
    Path("known.json").write_text(Path("known.json").read_text(), encoding, newline="\r\n")
    assert check(faulty("old"), "", "--baseline", "known.json")["exit"] == 0


def test_a_dim_that_nothing_names_takes_the_size_that_a_script_passed(check):
    Path("train.py").write_text("from model import *\nLazy(24)(torch.ones(2, 24))\n")
    code = """
        class Lazy(nn.Module):
            def __init__(self, width):
                super().__init__()
                self.out = nn.Parameter(torch.ones(width{}))
            def forward(self, x: Float[Tensor, "b d"]) -> Float[Tensor, "b d"]:
                return x.sum(1, keepdim=True) * self.out  # here
    """
    scripts = '[tool.shapespec]\nscripts = ["train.py"]'
    assert_checked(check(code.format(""), scripts), 2)
    assert_fails_here(check(code.format(" + 1"), scripts))


def test_a_part_that_the_object_was_built_without_is_a_skip(check):
    code = """
        class Tagger(nn.Module):
            def __init__(self, tokenizer=None):
                super().__init__()
                self.tokenizer = tokenizer
            def encode(self) -> Int[Tensor, "n"]:
                return self.tokenizer("text")
            def forward(self, x: Float[Tensor, "b"]) -> Float[Tensor, "b"]:
                assert type(x) == Tensor
                return x
    """
    result = check(code)
    assert (result["checked"], result["skipped"], result["failed"]) == (1, 1, 0)


SPLIT = """
@dataclass
class Config:
    split: bool = False
    scaled: bool = False
class Heads(nn.Module):
    def __init__(self):
        super().__init__()
        self.cfg, self.w = Config(), nn.Parameter(torch.ones(4, 8, 6))
    def forward(
        self, x: Float[Tensor, "b 8"] | Float[Tensor, "b 4 8"]
    ) -> Float[Tensor, "b 4 6"]:
        x = x * 2 if self.cfg.scaled else x
        return torch.einsum("{split}" if self.cfg.split else "bd,hde->bhe", x, self.w)  # here
"""


def test_a_member_of_a_union_may_be_meant_for_another_setting(check):
    report = check(SPLIT.format(split="bhd,hde->bhe"))
    assert_checked(report, 1)
    assert any("is meant for self.cfg.split=True" in each for each in report["assumptions"])


@pytest.mark.parametrize("split", ["bdh,hde->bhe", "bd,hde->bhe"])
def test_a_member_that_works_under_no_setting_fails(check, split):
    assert_fails_here(check(SPLIT.format(split=split)))


def test_a_flag_that_skips_the_work_excuses_nothing(check):
    assert_fails_here(
        check("""
        class Pool(nn.Module):
            def __init__(self):
                super().__init__()
                self.off = False
            def forward(self, x: Float[Tensor, "b 8"] | Float[Tensor, "b t 8"]):
                return x if self.off else torch.mm(x, torch.ones(8, 2))  # here
        """)
    )


def test_a_member_may_be_meant_for_an_optional_number(check):
    report = check("""
        class Net(nn.Module):
            def __init__(self):
                super().__init__()
                self.embed, self.out = nn.Embedding(9, 8), nn.Linear(8, 2)
            def forward(
                self, x: Int[Tensor, "b"] | Float[Tensor, "b 8"], start: int | None = None
            ) -> Float[Tensor, "b 2"]:
                return self.out(self.embed(x) if start is None else x)
        """)
    assert_checked(report, 1)
    assert any("is meant for start=1" in each for each in report["assumptions"])


CACHE = """
@dataclass
class Cache:
    keys: Float[Tensor, "b t"]
    mask: Float[Tensor, "b t"]
    def add_keys(self, new: Float[Tensor, "b 1"]):
        self.keys = torch.cat([self.keys, new], 1)
    def add_mask(self, new: Float[Tensor, "b 1"]):
        self.mask = torch.cat([self.mask, new], 1)
def attend(cache: Cache): ...
def step(cache: Cache, new: Float[Tensor, "b 1"]):
    cache.add_keys(new)
    {then}
    attend(cache)  # here
"""


def test_an_object_may_be_halfway_through_an_update_in_its_own_methods(check):
    assert check(CACHE.format(then="cache.add_mask(new)"), "", "-k", "step")["exit"] == 0
    assert_fails_here(check(CACHE.format(then="pass"), "", "-k", "step"))


def test_an_inner_axis_takes_the_size_at_which_a_script_ran(check):
    code = """
        class Scores(nn.Module):
            def __init__(self, groups, width):
                super().__init__()
                self.groups, self.w = groups, nn.Parameter(torch.ones(groups, width))
            def forward(self, q: Float[Tensor, "b h t d"], k: Float[Tensor, "b g t d"]):
                return (q.unflatten(1, (self.groups, -1)) * k[:, :, None]).sum({axis})  # here
        if __name__ == "__main__":
            Scores(2, 6)(torch.ones(3, 2, 5, 6), torch.ones(3, 2, 5, 6))
        """
    settings = '[tool.shapespec]\nscripts.tiny = "model.py"'
    assert_checked(check(code.format(axis=-1), settings), 2)
    assert_fails_here(check(code.format(axis=5), settings))


def test_a_refusal_is_not_blamed_on_a_member_that_fails_before_it(check):
    report = check("""
        def f(x: Float[Tensor, "b t"] | Float[Tensor, "b t 2"], y: Float[Tensor, "b s"]):
            _, t = x.shape  # here
            if t != y.shape[1]:
                raise ValueError("lengths differ")  # here
        """)
    assert_fails_here(report)
    assert "lengths differ" in report["findings"][0]["message"]
