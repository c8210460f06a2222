"""A release that lacks a private name gets one plain message, wherever we meet the gap."""

import json
import subprocess
import sys

import jax
import pytest
import torch
from torch.utils.data import DataLoader

from shapespec import InconclusiveError, ShapeDtypeStruct, dry_run, eval_shape, trace_loader

VERSIONS = {"torch": torch.__version__, "jax": jax.__version__}
# Each is needed as a run starts, or only in the middle of it.
TORCH_NAMES = [
    "torch.nn.init._no_grad_trunc_normal_",
    "torch._C._get_deterministic_algorithms",
    "torch._C._ExcludeDispatchKeyGuard",
]
CHECKED = """
from typing import Annotated
from torch import Tensor
from shapespec import Spec, checked

@checked
def double(x: Annotated[Tensor, Spec("float32[B]")]) -> Annotated[Tensor, Spec("float32[B]")]:
    return x * 2

@checked
def halve(x: Annotated[Tensor, Spec("float32[B]")]) -> Annotated[Tensor, Spec("float32[B]")]:
    return x / 2
"""


def assert_plain(message, name):
    library = name.partition(".")[0]
    assert message.startswith(f"this shapespec does not support {library} {VERSIONS[library]}: ")
    assert name.rpartition(".")[2] in message


def assert_one_finding(report, name):
    (finding,) = report["findings"]
    assert (report["status"], finding["code"]) == ("inconclusive", "unsupported")
    assert finding["help"] == f"upgrade shapespec, or downgrade {name.partition('.')[0]}"
    assert_plain(finding["message"], name)


def predict(x):
    with torch.autocast("cuda"):
        return torch.nn.Linear(3, 1).cuda()(x.cuda())


def train():
    predict(torch.ones(2, 3)).sum().backward()


@pytest.mark.parametrize("name", TORCH_NAMES)
def test_dry_run(name, monkeypatch):
    with monkeypatch.context() as hidden:
        hidden.delattr(name)
        assert_one_finding(dry_run(train).to_dict(), name)
    assert dry_run(train).status == "ok"


def test_dry_run_of_jax(monkeypatch):
    monkeypatch.delattr(name := "jax._src.pjit._run_python_pjit")
    assert_one_finding(dry_run(lambda: jax.numpy.ones(3)).to_dict(), name)


@pytest.mark.parametrize("name", TORCH_NAMES)
def test_eval_shape(name, monkeypatch):
    monkeypatch.delattr(name)
    with pytest.raises(InconclusiveError) as raised:
        eval_shape(predict, ShapeDtypeStruct(("B", 3), "float32"), backend="torch")
    assert_plain(str(raised.value), name)


def test_trace_loader(monkeypatch):
    monkeypatch.delattr(DataLoader, "_get_iterator")
    with pytest.raises(InconclusiveError) as raised:
        trace_loader(DataLoader(range(4)))
    assert_plain(str(raised.value), "torch.DataLoader._get_iterator")


@pytest.mark.parametrize(
    ("name", "arguments", "text"),
    [
        ("torch._C._functorch.is_functorch_wrapped_tensor", ["run"], "import torch"),
        ("torch._C._LinAlgError", ["run", "--ranks", "2"], "import torch.distributed"),
        ("torch._C._LinAlgError", ["check"], CHECKED),
        ("torch._utils.ExceptionWrapper", ["run"], "import torch"),
        ("jax._src.core.check_bool_conversion", ["run"], "import jax"),
    ],
    ids=["run", "ranks", "check", "loaders", "jax"],
)
def test_a_name_that_our_modules_need_as_they_load(name, arguments, text, tmp_path):
    script = tmp_path / "job.py"
    script.write_text(text)
    code = (
        f"import {name.partition('.')[0]}; del {name}\n"
        "from shapespec.cli.main import main; raise SystemExit(main())"
    )
    command = [sys.executable, "-c", code, *arguments, "--json", "-", str(script)]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 3 and "Traceback" not in done.stderr, done.stderr
    report = json.loads(done.stdout)
    report["findings"] = [f for f in report["findings"] if f["code"] != "nothing-checked"]
    assert_one_finding(report, name)


def test_the_users_own_slips_are_still_theirs():
    class Forgetful(torch.nn.Module):
        def __init__(self):
            pass

    for job in (lambda: torch._no_such_name, lambda: Forgetful().cuda()):
        (finding,) = dry_run(job).findings
        assert "AttributeError" in finding.message and "does not support" not in finding.message
