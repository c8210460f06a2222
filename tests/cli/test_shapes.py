import json
import sys
import tomllib

import pytest

from shapespec.cli.main import main

TORCH = """\
import torch
class Net(torch.nn.Linear):
    def forward(self, x):
        self.last = x[:, 0]
        first, second = super().forward(
            x,
        ).chunk(2, -1)
        return first * second
model = Net(8, 6).cuda()
for batch in torch.utils.data.DataLoader([{"x": torch.ones(8)}] * 10, 4):
    out = model(batch["x"].cuda())
    out += 1
    count = len(out)
"""
JAX = """\
import jax, jax.numpy as jnp
@jax.jit
def step(x):
    hidden = x @ jnp.ones((8, 5))
    return hidden.argmax(-1)
step(jnp.ones((4, 8)))
"""


@pytest.fixture
def shapes(tmp_path, monkeypatch, capsys, faults_in_axes_raise):
    monkeypatch.chdir(tmp_path)

    def run(text, status=0):
        (tmp_path / "job.py").write_text(text)
        assert main(["shapes", "job.py", "--json", "r.json"]) == status
        listed = json.loads((tmp_path / "r.json").read_text())["shapes"]
        return {(each["line"], each["name"]): each["spec"] for each in listed}

    return run


def test_each_line_that_makes_an_array(shapes, capsys):
    assert shapes(TORCH) == {
        (4, "self.last"): "float32[B]",
        (5, "first"): "float32[B, 3]",
        (5, "second"): "float32[B, 3]",
        (8, "return"): "float32[B, 3]",
        (10, 'batch["x"]'): "float32[B, 8]",
        (11, "out"): "float32[B, 3]",
        (12, "out"): "float32[B, 3]",
    }
    assert "return first * second  # float32[B, 3] (B is 2 or 4)" in capsys.readouterr().out


def test_inside_jit(shapes):
    assert shapes(JAX) == {(4, "hidden"): "float32[4, 5]", (5, "return"): "int32[4]"}


def test_up_to_a_failure(shapes):
    text = "import numpy as np\nx = np.ones((2, 3))\nx = x @ x\n"
    assert shapes(text, 1) == {(2, "x"): "float64[2, 3]"}


MODEL = """\
from dataclasses import dataclass

import torch
import torch.nn.functional as F


@dataclass
class Settings:
    width: int = 8


class Net(torch.nn.Module):
    def __init__(self, settings):
        super().__init__()
        self.settings = settings
        self.embed = torch.nn.Embedding(8, settings.width)

    def forward(self, ids, scale: float = 1.0):  # café
        "Has a docstring."
        hidden = self.embed(ids) * scale
        square = torch.ones(8, 8)
        return (
            hidden
        )


def flat(hidden, mask=None):
    return hidden[:, :-1].flatten(0, 1)


if __name__ == "__main__":
    model = Net(Settings())
    for ids in torch.utils.data.DataLoader(torch.randint(8, (16, 8)), 8):
        rows = flat(model(ids))
        F.cross_entropy(rows, ids[:, 1:].flatten()).backward()
"""


def test_names_follow_the_axes_and_not_their_sizes(shapes):
    found = shapes(MODEL)
    assert found[20, "hidden"] == found[22, "return"] == "float32[B, T, 8]"
    assert found[21, "square"] == "float32[8, 8]"
    assert found[34, "rows"] == "float32[B*(T-1), 8]"


def test_a_name_in_a_spec_stays(shapes):
    imports = "from dataclasses import dataclass; from typing import Annotated; import shapespec"
    spec = 'hidden: Annotated[torch.Tensor, shapespec.Spec("float[rows, T, width]")],'
    found = shapes(MODEL.replace("hidden,", spec).replace(imports.split(";")[0], imports))
    assert found[20, "hidden"] == "float32[rows, T, width]"


def test_names_in_a_jitted_gradient(shapes):
    found = shapes(
        "import jax, jax.numpy as jnp\n"
        "def loss(w, x):\n"
        "    hidden = x @ w\n"
        "    return (hidden ** 2).mean()\n"
        "jax.jit(jax.grad(loss))(jnp.ones((4, 5)), jnp.ones((4, 4)))\n"
    )
    assert found[3, "hidden"] == "float32[B, 5]"


@pytest.mark.usefixtures("too_long_to_run_whole")
def test_a_size_from_a_shortened_loop_is_marked(shapes, capsys):
    found = shapes(
        "import torch\n"
        "model = torch.nn.Linear(8, 3)\n"
        "optimizer, seen = torch.optim.SGD(model.parameters()), []\n"
        "for x in torch.utils.data.DataLoader(torch.ones(40_000, 8), 4):\n"
        "    model(x).sum().backward()\n"
        "    optimizer.step(), optimizer.zero_grad(), seen.append(x)\n"
        "every = torch.cat(seen)\n"
    )
    assert found[4, "x"] == "float32[B, 8]" and found[7, "every"] == "float32[d0, 8]"
    assert "after a shortened loop" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("first", "expected"),
    [
        ("", 'ids: Annotated[torch.Tensor, Spec("int[B, T]")], scale: float = 1.0) -> Annotated['),
        ("import jaxtyping\n", '1.0) -> Float[torch.Tensor, "B T width"]:  # café'),
    ],
)
def test_annotations_pass_the_check_and_catch_a_fault(
    first, expected, tmp_path, monkeypatch, capsys
):
    pytest.importorskip("libcst")
    monkeypatch.chdir(tmp_path)
    source = ("\ufeff" + first + MODEL).replace("\n", "\r\n").encode()
    (job := tmp_path / "job.py").write_bytes(source)
    assert main(["shapes", "job.py", "--annotate"]) == 0
    assert expected in capsys.readouterr().out and job.read_bytes() == source

    assert main(["shapes", "job.py", "--annotate", "--write"]) == 0
    written = job.read_bytes()
    lost = set(source.splitlines(keepends=True)) - set(written.splitlines(keepends=True))
    assert len(lost) == 3 and all(b"def " in line for line in lost)
    assert main(["shapes", "job.py", "--annotate", "--write"]) == 0 and job.read_bytes() == written
    assert main(["check", "job.py"]) == 0

    job.write_bytes(written.replace(b"(ids) * scale", b"(ids).transpose(0, 1)"))
    assert main(["check", "job.py"]) == 1


def test_nothing_is_written_after_a_failure_or_without_annotate(tmp_path, monkeypatch):
    pytest.importorskip("libcst")
    monkeypatch.chdir(tmp_path)
    (job := tmp_path / "job.py").write_text(source := MODEL + "    rows @ rows\n")
    assert main(["shapes", "job.py", "--write"]) == 2
    assert main(["shapes", "job.py", "--annotate", "--write"]) == 1
    assert job.read_text() == source


def test_a_jax_function_with_a_batch_and_opaque_weights(tmp_path, monkeypatch):
    pytest.importorskip("libcst")
    monkeypatch.chdir(tmp_path)
    (tmp_path / "pyproject.toml").write_text('[tool.shapespec.scripts]\ntrain = "job.py"\n')
    (job := tmp_path / "job.py").write_text(
        "import jax, jax.numpy as jnp\n"
        "def loss(weights, batch):\n"
        "    return ((batch[0] @ weights[0] - batch[1]) ** 2).mean()\n"
        "if __name__ == '__main__':\n"
        "    batch = jnp.ones((4, 24)), jnp.ones((4, 10))\n"
        "    jax.jit(jax.grad(loss))([jnp.ones((24, 10))], batch)\n"
    )
    assert main(["shapes", "job.py", "--annotate", "--write"]) == 0
    assert 'batch: tuple[Annotated[jax.Array, Spec("float[B, D]")], ' in job.read_text()
    assert main(["check", "--update"]) == 0


LAYERS = """\
import torch
from torch import nn


class Norm(nn.Module):
    def __init__(self, width, kind):
        super().__init__()
        self.weight = nn.Parameter(torch.ones({"scaled": width}[kind]))

    def forward(self, x):
        return x * self.weight


class Mixer(nn.Module):
    def __init__(self, options):
        super().__init__()
        self.embed = nn.Embedding(options.tokens, options.width, options.pad)
        self.norm = Norm(options.width, "scaled")
        self.mix = nn.Linear(options.length, options.length)

    def forward(self, ids):
        return self.mix(self.norm(self.embed(ids)).transpose(1, 2)).transpose(1, 2)


def masked(scores, mask=None):
    return scores * mask


def last(model, ids: torch.Tensor):
    return model(ids)[:, -1]


def limited(hidden):
    return hidden + torch.ones(10, 24, device=hidden.device)[: hidden.shape[1]]


def pixels(images, caption):
    return images.view(-1, 48) / 255
"""
UNGUARDED = """\
from argparse import Namespace
import torch
from layers import Mixer, last, limited, masked, pixels

def score(hidden):
    return masked(hidden, torch.ones_like(hidden)).sum()

pixels(torch.ones(2, 4, 4, 3, dtype=torch.uint8), "private")
model = Mixer(Namespace(tokens=50, width=24, length=10, pad=None, key="hunter" + "2", out="/a"))
for ids in torch.utils.data.DataLoader(torch.randint(50, (16, 10)), 8):
    (score(model.cuda()(ids.cuda())) + limited(model.embed(ids.cuda())).sum()).backward()
last(model, ids.cuda())
"""


@pytest.fixture
def adopt(tmp_path, monkeypatch):
    pytest.importorskip("libcst")
    monkeypatch.chdir(tmp_path)
    monkeypatch.delitem(sys.modules, "layers", raising=False)
    (tmp_path / "layers.py").write_text(LAYERS)
    (tmp_path / "job.py").write_text(UNGUARDED)
    return lambda *flags: main(["shapes", "job.py", "--annotate", *flags])


def test_a_project_without_settings_passes_the_check_after_two_commands(adopt, tmp_path, capsys):
    assert adopt() == 0 and not (tmp_path / "pyproject.toml").exists()
    assert adopt("--write") == 0
    said, layers = capsys.readouterr().out, tmp_path / "layers.py"
    assert "left out job.py: `check` would run its job" in said and "left out masked: " in said
    assert (tmp_path / "job.py").read_text() == UNGUARDED
    source = layers.read_text()
    assert "def masked(scores, mask=None):" in source and 'Spec("float[B, T, width]")' in source
    given = tomllib.loads((tmp_path / "pyproject.toml").read_text())["tool"]["shapespec"]["given"]
    assert given["Norm"] == {"width": 24, "kind": "scaled"} and "Norm.forward" not in given
    assert given["Mixer"]["options"].keys() == {"tokens", "width", "length", "pad"}
    assert given["Mixer.forward"] == {"T": 10} and "caption" not in given["pixels"]
    assert given["limited"]["T"] == 7 and given["last"]["model"]["factory"] == "layers.py:Mixer"
    assert given["last"]["ids"] == {"spec": "int[N, D]"} and "ids: torch.Tensor) ->" in source
    assert main(["check", "--min-checked", "100"]) == 0

    layers.write_text(source.replace("x * self.weight", "x * self.weight[:, None]"))
    assert main(["check"]) == 1


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_settings_keep_their_bytes_and_their_entries(adopt, tmp_path, encoding):
    text = '# café\r\n[tool.shapespec.given]\r\nNorm = { width = 12, kind = "scaled" }'
    (settings := tmp_path / "pyproject.toml").write_bytes(before := text.encode(encoding))
    assert adopt("--write") == 0
    after = settings.read_bytes()
    assert after.startswith(before) and "\n" not in after.decode(encoding).replace("\r\n", "")
    given = tomllib.loads(after.decode(encoding))["tool"]["shapespec"]["given"]
    assert given["Norm"]["width"] == 12 and "Mixer" in given


def test_a_module_that_the_check_cannot_import_is_left_alone(adopt, tmp_path, capsys):
    (layers := tmp_path / "layers.py").write_text(source := LAYERS + "torch.ones(1).cuda()\n")
    assert adopt("--write") == 0
    assert layers.read_text() == source and "left out Norm.forward: " in capsys.readouterr().out


def test_a_flax_layer_that_takes_a_value_when_built_or_when_called(adopt, tmp_path):
    pytest.importorskip("flax")
    (job := tmp_path / "job.py").write_text(
        "import jax, flax.linen as nn\n"
        "class Layer(nn.Module):\n"
        "    width: int\n"
        "    frozen: bool | None = None\n"
        "    @nn.compact\n"
        "    def __call__(self, x, frozen=None):\n"
        "        nn.merge_param('frozen', self.frozen, frozen)\n"
        "        return nn.Dense(self.width)(x)\n"
        "if __name__ == '__main__':\n"
        "    Layer(12).init(jax.random.key(0), jax.numpy.ones((4, 9)), True)\n"
    )
    assert adopt("--write") == 0 and 'Spec("float[N, D]")' in job.read_text()
    assert main(["check", "--min-checked", "100"]) == 0


def test_a_batch_of_one_lends_its_name_to_no_other_axis(shapes):
    found = shapes(
        "import torch\n"
        "hidden = torch.nn.Conv2d(3, 4, 1).cuda()(torch.ones(1, 3, 6, 9).cuda())\n"
        "hidden.sum().backward()\n"
    )
    assert found[2, "hidden"] == "float32[1, 4, 6, 9]"


@pytest.mark.parametrize(("spec", "status"), [("float[B, D]", 0), ("float[D, B]", 1), ("fl[", 2)])
def test_the_settings_give_a_plain_parameter_its_spec(tmp_path, monkeypatch, spec, status):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "pyproject.toml").write_text(f'[tool.shapespec.given]\nx = {{ spec = "{spec}" }}\n')
    (tmp_path / "pooling.py").write_text(
        "from typing import Annotated\nimport numpy as np\nfrom shapespec import Spec\n"
        "def pool(x: np.ndarray) -> Annotated[np.ndarray, Spec('float[B]')]:\n"
        "    return x.mean(1)\n"
    )
    assert main(["check"]) == status


def test_a_holder_of_settings_keeps_its_methods(adopt, tmp_path):
    (tmp_path / "layers.py").write_text(
        "import torch\n"
        "class Options:\n"
        "    def __init__(self, **fields): vars(self).update(fields)\n"
        "    def wide(self): return 4 * self.width\n"
        "class Up(torch.nn.Linear):\n"
        "    def __init__(self, options): super().__init__(options.width, options.wide())\n"
        "    def forward(self, x): return super().forward(x)\n"
    )
    job = "from layers import *\nUp(Options(width=12))(torch.ones(5, 12))\n"
    (tmp_path / "job.py").write_text(job)
    assert adopt("--write") == 0 and main(["check", "--min-checked", "100"]) == 0
