"""The public surface as text, one fact a line, so that a compatible change only adds lines.

What a caller must give is part of its function's, command's or route's own line, since a new one breaks callers.

    python -m tests.compatibility.surface    # rewrites surface.txt
"""

import inspect
import pkgutil
import re
from dataclasses import fields, is_dataclass
from enum import Enum
from importlib import import_module
from itertools import filterfalse
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import get_args, get_type_hints

from pydantic import BaseModel
from pydantic.json_schema import models_json_schema
from typer.main import get_command

import finfarm
from finfarm import jobs, sdk
from finfarm.cli import app, fin, report
from finfarm.core import TARGETS
from finfarm.core.registry import ENTRY_POINT as OPERATIONS
from finfarm.db import Store
from finfarm.service.api.app import create_app
from finfarm.service.settings import Settings
from finfarm.solvers import ENTRY_POINT, registry
from finfarm.solvers.custom import CustomSolver

LISTING = Path(__file__).with_name("surface.txt")
PACKAGE = Path(finfarm.__file__).parent
PRIVATE = re.compile(r"python .*\.additions$|python finfarm\.sdk\.Build source|json DeviceReport\.")
"""What finfarm's own modules need of public classes, and the layout of a device report."""


def signature(name, function):
    parameters = [
        each.replace(annotation=each.empty)
        for each in inspect.signature(function).parameters.values()
        if each.name != "self"
    ]
    required = [each for each in parameters if each.default is each.empty]
    yield f"{name}{inspect.Signature(required)}"
    for position, each in enumerate(parameters):
        if each not in required:
            text = re.sub(r"Epilogue\(.*\)", "Epilogue()", str(each))  # it may gain fields
            yield f"{name} {text}" + ("" if each.kind is each.KEYWORD_ONLY else f" at {position}")


def members(name, cls):
    """Those that finfarm defines. A model's fields are listed with the JSON."""
    ours = [base for base in cls.__mro__ if base.__module__.startswith("finfarm.")]
    names = {member for base in ours for member in [*vars(base), *inspect.get_annotations(base)]}
    for member in names - ({each.name for each in fields(cls)} if is_dataclass(cls) else set()):
        if not member.startswith("_") or member in ("__call__", "__enter__"):
            value = getattr(cls, member, None)
            yield from signature(f"{name}.{member}", value) if callable(value) else [f"{name}.{member}"]


def describe(name, value):
    if not inspect.isclass(value):
        yield from signature(name, value) if inspect.isfunction(value) else [name]
    elif issubclass(value, BaseModel):
        yield name
    elif issubclass(value, Exception):
        yield f"{name} is a {value.__base__.__name__}"
    else:
        yield from [name] if value is finfarm.Kernel or issubclass(value, Enum) else signature(name, value)
        yield from members(name, value)


def exports(module):
    for name in module.__all__:
        yield from describe(f"{module.__name__}.{name}", getattr(module, name))


def python():
    yield from ("finfarm.__version__", *exports(finfarm), *exports(sdk))
    steps = (each.name for each in fields(sdk.Conv.epilogue))
    yield from (f"a problem's epilogue.{member}" for member in (*steps, "macros"))


def torch():
    yield from exports(import_module("finfarm.torch"))
    options = fields(import_module("finfarm.torch.backend.options").Options)
    yield from (f"torch.compile option {each.name}={each.default}" for each in options)
    yield from (str(op) for op in import_module("torch")._C._jit_get_all_schemas() if "finfarm::" in op.name)


def choices(command, option):
    hint = get_type_hints(command.callback)[option.name]
    enums = [each for each in (hint, *get_args(hint)) if isinstance(each, type) and issubclass(each, Enum)]
    return [choice for each in enums for choice in each]


def cli():
    yield from usage("finfarm", get_command(app))
    yield from usage("finfarm-fin", get_command(fin.stand_in))


def usage(name, command):
    required = [
        each.name.upper() if each.param_type_name == "argument" else each.opts[0]
        for each in command.params
        if each.required
    ]
    yield " ".join([name, *required])
    for each in command.params:
        if each.param_type_name == "argument":
            yield f"{name} [{each.name.upper()}{'...' * (each.nargs == -1)}]"
            continue
        default = "" if each.is_flag or each.default in (None, "") else f", by default {each.default}"
        for flag in each.opts + each.secondary_opts:
            yield f"{name} [{flag}{'' if each.is_flag else ' VALUE'}{'...' * each.multiple}]{default}"
            yield from (f"{name} [{flag} {choice}]" for choice in choices(command, each))
    for word, each in getattr(command, "commands", {}).items():
        yield from usage(f"{name} {word}", each)


def status():
    yield from (f"{getattr(report, name)} {name}" for name in ("DONE", "FAILED", "UNUSABLE", "INTERRUPTED"))
    yield f"{fin.NO_OUTPUT} NO_OUTPUT, of finfarm-fin"


def openapi():
    with TemporaryDirectory() as folder, Store(f"{folder}/db") as store:
        return create_app(store, Settings()).openapi()


def kinds(schema):
    """The types or constants that a JSON schema allows."""
    if "anyOf" in schema:
        return [kind for each in schema["anyOf"] for kind in kinds(each)]
    if "const" in schema:
        return [repr(schema["const"])]
    if "items" in schema:
        return [f"[{kind}]" for kind in kinds(schema["items"])]
    if "$ref" in schema:
        return [schema["$ref"].rpartition("/")[2]]
    return [repr(each) for each in schema.get("enum", ())] or [schema.get("type", "any")]


def http():
    for path, operations in openapi()["paths"].items():
        for method, operation in operations.items():
            route, parameters = f"{method.upper()} {path}", operation.get("parameters", ())
            yield " ".join([route, *(p["name"] for p in parameters if p["required"] and p["in"] != "path")])
            for each in parameters:
                default = f", by default {each['schema']['default']}" if "default" in each["schema"] else ""
                for kind in set(kinds(each["schema"])) - {"null"}:
                    yield f"{route} {each['in']} {each['name']}: {kind}{default}"
            for code, reply in operation["responses"].items():
                for media, body in reply.get("content", {}).items() if code < "300" else ():
                    yield f"{route} {code} {media}: {' or '.join(kinds(body.get('schema', {})))}"


def json():
    """The service's documents, and the command line's, which are the models in finfarm.jobs."""
    modules = [import_module(each.name) for each in pkgutil.walk_packages(jobs.__path__, "finfarm.jobs.")]
    models = [
        (cls, "serialization")
        for module in modules
        for name, cls in inspect.getmembers(module, inspect.isclass)
        if issubclass(cls, BaseModel) and cls.__module__ == module.__name__ and name.isalpha()
    ]
    schemas = openapi()["components"]["schemas"] | models_json_schema(models)[1]["$defs"]
    for name, schema in schemas.items():
        yield from (f"{name}: {each!r}" for each in schema.get("enum", ()))
        for field, value in schema.get("properties", {}).items():
            yield from (f"{name}.{field}: {kind}" for kind in kinds(value))


def metric():
    return re.findall(r'"(finfarm_\w+)"', (PACKAGE / "service/api/metrics.py").read_text())


def variable():
    yield from (f"FINFARM_{name.upper()}" for name in Settings.model_fields)
    for file in PACKAGE.rglob("*.py"):
        yield from re.findall(r'environ\W[^"\n]*"(FINFARM_\w+)"', file.read_text())


def name():
    yield from (f"entry point {group}" for group in (ENTRY_POINT, OPERATIONS))
    yield from (f"arch {arch}" for arch in TARGETS)
    yield from (
        f"solver {key}"
        for key, each in registry().items()
        if each.__module__.startswith("finfarm.") and not isinstance(each, CustomSolver)
    )


SECTIONS = [python, torch, cli, status, http, json, metric, variable, name]


def lines(section):
    return sorted(filterfalse(PRIVATE.match, {f"{section.__name__} {fact}" for fact in section()}))


if __name__ == "__main__":
    LISTING.write_text("".join(f"{line}\n" for section in SECTIONS for line in lines(section)))
