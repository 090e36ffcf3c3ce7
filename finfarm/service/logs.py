"""Logs as one JSON object a line on stderr, with every known secret redacted."""

import json
import logging
import os
from collections.abc import Iterable
from datetime import UTC, datetime

from sqlalchemy import URL

from finfarm.service.settings import Settings

log = logging.getLogger("finfarm")

_NOT_FIELDS = {*vars(logging.makeLogRecord({})), "message", "color_message"}


class JsonFormatter(logging.Formatter):
    """What a call gives as `extra` becomes fields of the line."""

    def __init__(self, secrets: Iterable[str], **constants: str) -> None:
        super().__init__()
        self._secrets = list(secrets)
        self._constants = constants

    def format(self, record: logging.LogRecord) -> str:
        fields = {"message": record.getMessage()}
        fields |= {name: value for name, value in vars(record).items() if name not in _NOT_FIELDS}
        if record.exc_info:
            fields["exception"] = self.formatException(record.exc_info)
        time = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        head = {"time": time, "level": record.levelname.lower(), "logger": record.name, **self._constants}
        return json.dumps(head | {name: self._safe(value) for name, value in fields.items()})

    def _safe(self, value: object) -> object:
        if value is None or isinstance(value, int | float):
            return value
        text = str(value)
        for secret in self._secrets:
            text = text.replace(secret, "***")
        return text


def start_logging(settings: Settings, database: URL, **constants: str) -> None:
    given = (database.password, database.query.get("password"), os.environ.get("PGPASSWORD"))
    passwords = [str(password) for password in given if password]
    handler = logging.StreamHandler()
    handler.setFormatter(JsonFormatter([*settings.tokens, *passwords], **constants))
    logging.basicConfig(handlers=[handler], level=logging.WARNING, force=True)
    log.setLevel(settings.log_level.upper())
    engine = logging.getLogger("dbos")  # adds a plain handler of its own unless it finds one
    engine.handlers, engine.propagate = [handler], False
