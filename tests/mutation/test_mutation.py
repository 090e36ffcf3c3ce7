"""Samples of the mutation run."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.mutation.edits import edits


def mutate(*arguments):
    """In a process of its own, since it forks and pins itself to one processor."""
    command = [sys.executable, "-m", "tests.mutation", "--rounds=1", *arguments]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "wrong and rejected" in done.stdout.splitlines()[-1]


@pytest.mark.slow
def test_the_verifier_rejects_the_wrong_mutants_of_a_few_solvers():
    mutate("--size=6", "ConvDirect", "ConvImplicitGemm", "ConvThinPointwise", "BatchNormSplit")


@pytest.mark.full
def test_the_verifier_rejects_the_wrong_mutants_of_every_solver():
    mutate("--size=4", "--seed=1")


@pytest.mark.parametrize(
    ("line", "kind", "after"),
    [
        ("    sum += x[i] * w[i];", "operator", "sum = x[i] * w[i];"),
        ("    for (int i = 0; i < N; i++) f(i);", "bound", "for (int i = 0; i <= N; i++) f(i);"),
        ("    if (i >= size) return;", "guard", "if (false) return;"),
        ("    y[i] = x[j];  // x[k]", "index", "y[i] = x[0];"),
        ("    total[i] += part[i];", "rounding", "total[i] += half(part[i]);"),
        ("    for (int i = 0; i < N; i += 2) f(g(i));", "statement", "for (int i = 0; i < N; i += 2) {}"),
        ("    if (first) copy_wait<1>();", "barrier", "if (first) {}"),
    ],
)
def test_each_kind_of_edit_is_made_on_live_lines_only(line, kind, after):
    found = edits(f'#line 7 "kernel.hip"\n{line}\n{line}', {"kernel.hip:8"})
    assert {edit.row for edit in found} == {2}
    assert (kind, after) in {(edit.kind, edit.after.strip()) for edit in found}
