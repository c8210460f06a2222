"""Faults from public bug reports, each with its fixed twin, in their own words and in others."""

import ast
import importlib.util
import linecache
import symtable
import sys
from pathlib import Path

import pytest

from shapespec import dry_run

NEED_A_CONTRACT = {"sequence_parallel_drops_remainder", "token_ids_wrap_in_uint16"}
CASES = sorted((Path(__file__).parents[1] / "cases").glob("*.py"))


def respelt(source):
    """Without comments, and with every local variable that is no parameter renamed."""
    tree, tables = ast.parse(source), [symtable.symtable(source, "case", "exec")]
    local, kept = set(), set()
    for table in tables:
        tables += table.get_children()
        for symbol in table.get_symbols():
            is_plain = symbol.is_assigned() and not symbol.is_namespace()
            is_local = table.get_type() == "function" and not symbol.is_parameter()
            if symbol.is_local():
                (local if is_plain and is_local else kept).add(symbol.get_name())
    kept |= {node.name for node in ast.walk(tree) if isinstance(node, ast.ExceptHandler)}
    names = {name: f"v{number}" for number, name in enumerate(sorted(local - kept))}
    for node in ast.walk(tree):
        if isinstance(node, ast.Name):
            node.id = names.get(node.id, node.id)
        elif isinstance(node, ast.Nonlocal):
            node.names = [names.get(name, name) for name in node.names]
    return ast.unparse(tree)


def test_respelling_renames_and_strips():
    source = "def f(x):\n    best = x  # note\n    return best"
    assert respelt(source) == "def f(x):\n    v0 = x\n    return v0"


def load(path, monkeypatch):
    spec = importlib.util.spec_from_file_location(f"case_{path.stem}", path)
    case = importlib.util.module_from_spec(spec)
    monkeypatch.setitem(sys.modules, spec.name, case)
    spec.loader.exec_module(case)
    return case


@pytest.mark.filterwarnings("ignore:Using a target size")
@pytest.mark.parametrize("path", CASES, ids=lambda path: path.stem)
def test_the_fault_is_found_and_the_twin_is_clean_whatever_the_names(path, tmp_path, monkeypatch):
    case = load(path, monkeypatch)
    ranks = getattr(case, "WORLD_SIZE", 1)
    assert dry_run(case.fixed, ranks=ranks).findings == []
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
