"""Most benchmarks need a GPU, so no test runs them. They must at least find the names that they import."""

import ast
from importlib import import_module
from importlib.util import find_spec

import pytest

from benchmarks.farm import ROOT


@pytest.mark.slow
@pytest.mark.parametrize("path", sorted(ROOT.glob("benchmarks/*.py")), ids=lambda path: path.stem)
def test_what_a_benchmark_imports_from_finfarm_exists(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("finfarm"):
            module = import_module(node.module)
            for alias in node.names:
                assert hasattr(module, alias.name) or find_spec(f"{node.module}.{alias.name}")
