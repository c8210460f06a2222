"""Faults from public bug reports, each with its fixed twin, in their own words and in others."""

import ast
import builtins
import importlib.util
import io
import linecache
import os
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from shapespec import dry_run

NEED_A_CONTRACT = {"sequence_parallel_drops_remainder", "token_ids_wrap_in_uint16"}
CASES = sorted((Path(__file__).parents[1] / "cases").glob("*.py"))


# Words that a check of messages might go by.
BAIT = "device dtype shape size empty already twice NoneType 2 GPUs out of memory"
INTERFACE = {"faulty", "fixed", "WORLD_SIZE", "REAL_RUN"}
LIBRARY_OBJECTS = (
    *(torch.nn.Linear(1, 1), torch.nn.Conv1d(1, 1, 1), torch.nn.BatchNorm1d(1), torch.ones(1)),
    *(torch, torch.nn, torch.nn.functional, torch.cuda, torch.distributed, torch.autograd.Function),
    *(torch.utils.data.DataLoader([]), torch.utils.data.DistributedSampler, torch.optim.Optimizer),
    *(np, np.ones(1), dict, list, set, str, builtins, io.FileIO, os, os.path, Path),
)
LIBRARY_NAMES = {name for each in LIBRARY_OBJECTS for name in dir(each)}
LIBRARY_NAMES |= {"module", "param_groups", "state", "set_epoch", "setup", "pad_token"}


def own_names(tree):
    """The variables and the members that a case names itself, and that no library looks up."""
    nodes = list(ast.walk(tree))
    variables = {n.id for n in nodes if isinstance(n, ast.Name) and type(n.ctx) is ast.Store}
    variables |= {n.arg for n in nodes if isinstance(n, ast.arg)}
    variables |= {n.name for n in nodes if isinstance(n, ast.FunctionDef | ast.ClassDef)}
    members = {n.attr for n in nodes if isinstance(n, ast.Attribute) and type(n.ctx) is ast.Store}
    for body in (n.body for n in nodes if isinstance(n, ast.ClassDef)):
        targets = (getattr(n, "targets", [getattr(n, "target", n)])[0] for n in body)
        members |= {getattr(n, "name", getattr(n, "id", "")) for n in targets}
    kept = {n.arg for n in nodes if isinstance(n, ast.keyword)} | INTERFACE | set(dir(builtins))
    kept |= {(n.asname or n.name).partition(".")[0] for n in nodes if isinstance(n, ast.alias)}
    kept |= {n.name for n in nodes if isinstance(n, ast.ExceptHandler)}
    texts = (n.value for n in nodes if isinstance(n, ast.Constant) and isinstance(n.value, str))
    kept |= {word for text in texts if " " not in text for word in text.split(".")}
    kept |= members & LIBRARY_NAMES | {name for name in variables | members if name[:2] == "__"}
    return variables - kept, members - kept


def respelt(source):
    """Without comments, with other names, and with another text in every message."""
    tree = ast.parse(source)
    variables, members = own_names(tree)
    names = {name: f"v{number}" for number, name in enumerate(sorted(variables | members))}
    for node in ast.walk(tree):
        match node:
            case ast.Attribute(attr=name) if name in members:
                node.attr = names[name]
            case ast.Nonlocal() | ast.Global():
                node.names = [names.get(name, name) for name in node.names]
            case ast.Assert():
                node.msg = ast.Constant(BAIT)
            case ast.Raise(exc=ast.Call(args=[ast.Constant(str()) | ast.JoinedStr()])):
                node.exc.args = [ast.Constant(BAIT)]
            case ast.Name() | ast.arg() | ast.FunctionDef() | ast.ClassDef():
                field = next(each for each in ("id", "arg", "name") if each in node._fields)
                name = getattr(node, field)
                setattr(node, field, names[name] if name in variables else name)
    return ast.unparse(tree)


def test_respelling_renames_and_rewrites():
    source = (
        "class A:\n    def f(self, x):\n        self.best = x  # note\n        assert x.size, 'no'"
    )
    assert respelt(source) == (
        f"class v0:\n\n    def v2(v3, v4):\n        v3.v1 = v4\n        assert v4.size, {BAIT!r}"
    )


def load(path, monkeypatch):
    spec = importlib.util.spec_from_file_location(f"case_{path.stem}", path)
    case = importlib.util.module_from_spec(spec)
    monkeypatch.setitem(sys.modules, spec.name, case)
    spec.loader.exec_module(case)
    return case


@pytest.mark.usefixtures("few_files")
@pytest.mark.filterwarnings("ignore:Using a target size")
@pytest.mark.parametrize("path", CASES, ids=lambda path: path.stem)
def test_the_fault_is_found_and_the_twin_is_clean_whatever_the_names(path, tmp_path, monkeypatch):
    case = load(path, monkeypatch)
    ranks = getattr(case, "WORLD_SIZE", 1)
    findings = dry_run(case.faulty, ranks=ranks).findings
    assert bool(findings) == (path.stem not in NEED_A_CONTRACT)
    if case.REAL_RUN not in ("silent", "oom", "may-raise"):
        (error,) = (finding for finding in findings if finding.severity == "error")
        assert "# FAULT" in linecache.getline(error.file, error.line)

    (other := tmp_path / path.name).write_text(respelt(path.read_text()))
    case = load(other, monkeypatch)
    assert dry_run(case.fixed, ranks=ranks).findings == []
    again = dry_run(case.faulty, ranks=ranks).findings
    assert [(f.severity, f.code) for f in again] == [(f.severity, f.code) for f in findings]
