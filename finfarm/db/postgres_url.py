"""PostgreSQL locations as people write them. No message here quotes one, since any part may be the password."""

import re

from sqlalchemy import URL, make_url
from sqlalchemy.exc import ArgumentError

from finfarm.core import RefusedError

DRIVER = "postgresql+psycopg"

_KEYWORD = (
    r"(?:host|hostaddr|port|dbname|user|password|passfile|service|options|(?:ssl|connect_|application_)\w+)"
)
_CONNINFO = re.compile(rf"(?:^|[\s;]){_KEYWORD}\s*=", re.IGNORECASE)
_QUERY = re.compile(rf"\?(?=(?:\w+=[^&@]*&)*{_KEYWORD}=)")
_DAMAGED_URL = re.compile(r"postgres(?:ql)?(?:\+\w+)?:|[^/:]+:[^/]*@", re.IGNORECASE)
_MALFORMED = "the database URL is malformed; write postgresql://USER@HOST/NAME"


def is_server(name: str) -> bool:
    """Whether this is meant as a URL or a libpq string, and so must never be taken for a file's name."""
    return "://" in name or bool(_CONNINFO.search(name) or _DAMAGED_URL.match(name))


def parse(name: str) -> URL:
    """The URL for a name that `is_server`."""
    if _CONNINFO.search(name) and not re.match(r"\s*[\w+]+://", name):
        return _from_conninfo(name)
    try:
        url = make_url(_with_escaped_password(name.strip()))
    except (ArgumentError, ValueError):
        raise RefusedError(_MALFORMED) from None
    # Libraries that log a URL hide its password, but not one that is in the query.
    if passwords := url.normalized_query.get("password"):
        url = url.difference_update_query(["password"]).set(password=passwords[-1])
    return url


def _with_escaped_password(url: str) -> str:
    """SQLAlchemy ends the login at the first @, even in the query, and takes what follows for the host."""
    address, *query = _QUERY.split(url, maxsplit=1)
    login, at, place = address.rpartition("@")
    if match := re.fullmatch(r"([\w+]+://[^:/]*:)(.*)", login, re.DOTALL):
        login = match[1] + match[2].replace("@", "%40")
    return "?".join([login + at + place, *(text.replace("@", "%40") for text in query)])


def _from_conninfo(text: str) -> URL:
    from psycopg import Error
    from psycopg.conninfo import conninfo_to_dict

    malformed = RefusedError(
        "the libpq string is malformed; write host=HOST dbname=NAME user=USER password='…'"
    )
    try:
        values = {name: str(value) for name, value in conninfo_to_dict(text).items()}
    except Error:
        raise malformed from None
    if any("password=" in value.lower() for name, value in values.items() if name != "password"):
        raise malformed  # the pairs are separated by something other than spaces
    host = values.pop("host") if re.fullmatch(r"[\w.-]+", values.get("host", "")) else None
    port = int(values.pop("port")) if host and values.get("port", "").isdecimal() else None
    login = values.pop("user", None), values.pop("password", None)
    return URL.create(DRIVER, *login, host, port, values.pop("dbname", None), values)
