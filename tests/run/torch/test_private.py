"""The private names of torch that we rely on exist, and are used in one place."""

import ast
import importlib
from pathlib import Path

import pytest
import torch

import shapespec.run
from shapespec.run.torch import private

PACKAGE = Path(shapespec.run.__file__).parents[1]
FILES = sorted(path for path in PACKAGE.rglob("*.py") if path.parent.name == "torch")
NAMEDTUPLE_API = {"_replace", "_asdict", "_fields"}
PATCHED_BY_NAME = [
    "torch._C._autograd._push_saved_tensors_default_hooks",
    "torch._C._get_accelerator",
    "torch._C._group_tensors_by_device_and_dtype",
    "torch._dynamo.eval_frame._callback_from_stance",
    "torch._dynamo.eval_frame._stance",
    "torch._utils._rebuild_tensor",
    "torch.autograd.Variable._execution_engine",
    "torch.autograd._engine_run_backward",
    "torch.cuda._exchange_device",
    "torch.cuda._initialized",
    "torch.cuda._lazy_call",
    "torch.cuda._lazy_init",
    "torch.distributed.distributed_c10d._new_process_group_helper",
    "torch.nn.Module._apply",
    "torch.nn.Module._call_impl",
    "torch.nn.init._no_grad_trunc_normal_",
]


def attributes(path):
    return [
        node for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, ast.Attribute)
    ]


@pytest.mark.parametrize("name", PATCHED_BY_NAME)
def test_what_we_patch_exists(name):
    importlib.import_module("torch._dynamo")
    owner = torch
    for part in name.split(".")[1:]:
        assert hasattr(owner, part)
        owner = getattr(owner, part)


def test_what_we_call_in_cpp_exists():
    used = {n.attr for n in attributes(Path(private.__file__)) if ast.unparse(n.value) == "_C"}
    assert len(used) > 20 and {name for name in used if not hasattr(torch._C, name)} == set()


def test_the_key_that_carries_autocast_is_free_and_cuda_has_its_list():
    assert torch._C._dispatch_get_registrations_for_dispatch_key(private._SPARE_KEY_NAME) == []
    assert {"linear", "softmax.int", "layer_norm"} <= set(private.cuda_autocast_ops())


def test_private_names_are_used_only_in_the_files_for_them():
    uses = [
        f"{path.name}: {ast.unparse(node)}"
        for path in FILES
        for node in attributes(path)
        if path.name != "private.py"
        and node.attr.startswith("_")
        and not node.attr.endswith("__")
        and node.attr not in NAMEDTUPLE_API
        and ast.unparse(node.value) not in ("self", "end", "sys", "aten")
    ]
    assert uses == []


def test_autograd_tells_axes_and_shapes():
    x = torch.ones(2, 3, 4, requires_grad=True)
    assert private.saved_axes(x.softmax(-1).grad_fn, 3) == [2]
    assert private.saved_axes(x.transpose(-2, 0).grad_fn, 3) == [1, 0]
    assert private.saved_axes(x.permute(-1, 0, 1).grad_fn, 3) == [2, 0, 1]
    assert private.input_shape(x.sum(1).grad_fn, 0) == (2, 4)
