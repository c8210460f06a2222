"""A script may import a library before the framework that the library itself imports."""

import json
import subprocess
import sys

import pytest

JAX_JOB = """
import jax, optax
weights = jax.numpy.zeros(3)
optimizer = optax.adam(1e-3)
state = optimizer.init(weights)
for _ in range(2):
    updates, state = optimizer.update(weights, state)
    weights = optax.apply_updates(weights, updates)
"""
TORCH_JOB = """
import torch
model = torch.nn.Linear(3, 1).cuda()
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for _ in range(2):
    model(torch.ones(2, 3).cuda()).sum().backward()
    optimizer.step()
"""
FIRST_LINES = {
    "import optax": JAX_JOB,
    "from flax import nnx": JAX_JOB,
    "import orbax.checkpoint": JAX_JOB,
    "from transformers import PreTrainedModel": TORCH_JOB,
    "import accelerate": TORCH_JOB,
    "import lightning": TORCH_JOB,
}


@pytest.mark.parametrize("line", FIRST_LINES)
def test_a_library_imported_first_in_a_fresh_process(line, tmp_path):
    script = tmp_path / "train.py"
    script.write_text(line + FIRST_LINES[line])
    command = [sys.executable, "-m", "shapespec", "run", "--json", "-", str(script)]
    done = subprocess.run(command, capture_output=True, text=True)
    report = json.loads(done.stdout)
    assert (report["status"], report["findings"], report["steps"]) == ("ok", [], 2), done.stderr
