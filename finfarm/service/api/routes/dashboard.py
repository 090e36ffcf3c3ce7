"""The dashboard's files. They hold no data: the page asks the other routes for it, with the user's token."""

from collections.abc import Awaitable, Callable
from pathlib import Path

from fastapi import APIRouter, Response

router = APIRouter(include_in_schema=False)

_FOLDER = Path(__file__).parents[2] / "dashboard"
_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript"}
_HEADERS = {
    # With Trusted Types and no policy for them, the browser refuses to make markup of any string.
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; "
    "img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'; trusted-types 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",  # so that an upgrade never mixes old modules with new
}

FILES = {"/": _FOLDER / "index.html"} | {
    f"/dashboard/{file.name}": file for file in _FOLDER.iterdir() if file.suffix in (".css", ".js")
}


def _sender(file: Path) -> Callable[[], Awaitable[Response]]:
    """Served from memory, so that it needs none of the threads that may be waiting for the database."""
    content = file.read_bytes()

    async def dashboard() -> Response:
        return Response(content, media_type=_TYPES[file.suffix], headers=_HEADERS)

    return dashboard


for path, file in FILES.items():
    router.add_api_route(path, _sender(file), methods=["GET", "HEAD"])
