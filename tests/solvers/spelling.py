"""Pieces of driver commands, for the solvers' tests."""

import pytest

DIRECTIONS = ["-F 1", "-F 2", "-F 4"]
LAST = "--in_layout NHWC --fil_layout NHWC --out_layout NHWC"


def full(*values):
    return [pytest.param(value, marks=pytest.mark.full) for value in values]
