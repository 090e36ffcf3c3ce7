"""In a process under `finfarm exec`: runs every model's convolutions and norms on the winners."""

import atexit
import json
import os
import sys
from pathlib import Path

from finfarm.torch import router, winners
from finfarm.torch.coverage import ledger

SETTINGS = "FINFARM_EXEC"  # the variable that holds the command's options, as JSON


def start() -> None:
    if SETTINGS not in os.environ:
        return
    settings, routing = json.loads(os.environ[SETTINGS]), router.routing()
    router.use(winners.source(settings["db"], settings["bundle"]))
    ledger.warned = True  # the command says at its end what was missed

    def record(commands: list[str]) -> None:
        """At once, since a process may be killed, and in one write, since several share the file."""
        with Path(settings["missed"]).open("a", encoding="utf-8") as file:
            file.write("".join(f"{command}\n" for command in commands))

    routing.on_miss = record
    routing.catch_pytorchs_operators(router.Scope(strict=settings["strict"]))
    if settings["report"]:
        atexit.register(_report)


def _report() -> None:
    if (coverage := ledger.coverage()).rows:
        print(coverage, file=sys.stderr)
