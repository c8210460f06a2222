import json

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
def shapes(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def run(text, status=0):
        (tmp_path / "job.py").write_text(text)
        assert main(["shapes", "job.py", "--json", "r.json"]) == status
        listed = json.loads((tmp_path / "r.json").read_text())["shapes"]
        return {(each["line"], each["name"]): each["spec"] for each in listed}

    return run


def test_each_line_that_makes_an_array(shapes, capsys):
    assert shapes(TORCH) == {
        (4, "self.last"): "float32[d0]",
        (5, "first"): "float32[d0, 3]",
        (5, "second"): "float32[d0, 3]",
        (8, "return"): "float32[d0, 3]",
        (10, 'batch["x"]'): "float32[d0, 8]",
        (11, "out"): "float32[d0, 3]",
        (12, "out"): "float32[d0, 3]",
    }
    assert "return first * second  # float32[d0, 3] (d0 is 2 or 4)" in capsys.readouterr().out


def test_inside_jit(shapes):
    assert shapes(JAX) == {(4, "hidden"): "float32[4, 5]", (5, "return"): "int32[4]"}


def test_up_to_a_failure(shapes):
    text = "import numpy as np\nx = np.ones((2, 3))\nx = x @ x\n"
    assert shapes(text, 1) == {(2, "x"): "float64[2, 3]"}
