"""Fin JSON, driver commands and logs, find-db and perf-db files."""

from finfarm.core.request import Request
from finfarm.core.signature import command
from finfarm.formats.fin import read_job
from finfarm.formats.inputs import Input, parse_problem, read_arguments, read_inputs, read_text
from finfarm.formats.records import Fault, FinJob, Reading

__all__ = [
    "Fault",
    "FinJob",
    "Input",
    "Reading",
    "Request",
    "command",
    "parse_problem",
    "read_arguments",
    "read_inputs",
    "read_job",
    "read_text",
]
