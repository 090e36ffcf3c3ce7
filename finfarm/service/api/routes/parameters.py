"""The parameters and replies that several routes share."""

from typing import Annotated

from fastapi import Depends, Query, Request, Response

from finfarm.core.target import MAX_CU

MAX_INTEGER = 2**63 - 1
PRINTABLE = r"^[^\x00-\x1f]*$"
AFTER = "The `next` of the page before"
PROBLEM = Query(
    max_length=4000,
    description="A key or a driver command",
    examples=["conv -n 8 -c 16 -H 14 -W 14 -k 16 -F 1"],
)
BINARY = {"schema": {"type": "string", "format": "binary"}}


def json_reply(body: bytes, status: int = 200) -> Response:
    """For JSON that a subprocess or the cache has already encoded."""
    return Response(body, status, media_type="application/json")


async def _body(request: Request) -> bytes:
    return await request.body()


Body = Annotated[bytes, Depends(_body)]
Arch = Annotated[str | None, Query(max_length=80, description="Such as gfx942 or sm_90", examples=["gfx942"])]
NumCu = Annotated[int | None, Query(ge=1, le=MAX_CU, description="The number of compute units")]
Name = Annotated[str | None, Query(max_length=255, pattern=PRINTABLE, description="Of the file that is sent")]
After = Annotated[int, Query(ge=0, le=MAX_INTEGER, description=AFTER)]
PageSize = Annotated[int, Query(ge=1, le=1000)]
