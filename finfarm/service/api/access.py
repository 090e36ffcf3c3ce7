"""Authentication and the body's size limit. They apply to every route, so a new one needs a token by default."""

from hmac import compare_digest
from ipaddress import ip_address

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from finfarm.service.api.errors import ApiError
from finfarm.service.api.handlers import reply_to
from finfarm.service.api.routes import dashboard
from finfarm.service.logs import log
from finfarm.service.settings import Settings

OPEN_PATHS = (*dashboard.FILES, "/healthz", "/openapi.json")
READING = ("GET", "HEAD")


def is_loopback(host: str) -> bool:
    try:
        return ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host.lower() == "localhost"


class Guard:
    def __init__(self, app: ASGIApp, settings: Settings) -> None:
        self._app = app
        self._settings = settings
        self._tokens = [token.encode() for token in settings.tokens]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http":
            headers = Headers(scope=scope)
            try:
                if not self._tokens:
                    _check_local(headers)
                scope.setdefault("state", {})["may_write"] = not self._tokens or self._check_token(
                    scope, headers
                )
                self._check_size(int(headers.get("content-length", 0)))
            except HTTPException as error:
                log.warning("request refused", extra={"status": error.status_code, "path": scope["path"]})
                return await reply_to(error)(scope, receive, send)
            receive = self._counted(receive)
        return await self._app(scope, receive, send)

    def _check_token(self, scope: Scope, headers: Headers) -> bool:
        """Returns whether the token may write."""
        reading = scope["method"] in READING
        if reading and scope["path"] in OPEN_PATHS:
            return False
        scheme, _, rest = headers.get("authorization", "").partition(" ")
        given = rest.strip().encode("latin-1")
        if scheme.lower() != "bearer" or not any(compare_digest(given, token) for token in self._tokens):
            fault = "the bearer token is wrong" if given else "a bearer token is needed"
            raise ApiError(401, "Authorization", fault, {"WWW-Authenticate": "Bearer"})
        writer = self._settings.token
        may_write = writer is not None and compare_digest(given, writer.get_secret_value().encode())
        if not (reading or may_write):
            raise ApiError(403, "Authorization", "this token may only read")
        return may_write

    def _check_size(self, nbytes: int) -> None:
        if nbytes > self._settings.max_body_bytes:
            raise ApiError(413, "body", f"a body may hold at most {self._settings.max_body_bytes} bytes")

    def _counted(self, receive: Receive) -> Receive:
        """A chunked body does not say its length beforehand."""
        total = 0

        async def counted() -> Message:
            nonlocal total
            message = await receive()
            total += len(message.get("body", b""))
            self._check_size(total)
            return message

        return counted


def _check_local(headers: Headers) -> None:
    """With no token, the one outsider who can reach loopback is a web page in the user's browser.

    A browser names such a page in Origin on every request that is not a plain read, and where the page has
    pointed its own name at 127.0.0.1, that name is in Host.
    """
    host = headers.get("host", "localhost")
    name = host if host.endswith("]") else host.rsplit(":", 1)[0]
    if not is_loopback(name):
        raise ApiError(403, "Host", "a server with no token answers only as localhost or a loopback address")
    if headers.get("origin") not in (None, f"http://{host}"):
        raise ApiError(403, "Origin", "a server with no token takes no requests from other sites' pages")
