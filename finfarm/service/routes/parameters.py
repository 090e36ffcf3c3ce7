"""The query parameters that several routes share."""

from typing import Annotated

from fastapi import Query

from finfarm.problems.target import MAX_CU

MAX_COUNT = 10**9
MAX_INTEGER = 2**63 - 1

Arch = Annotated[str | None, Query(max_length=80, description="Such as gfx942 or sm_90", examples=["gfx942"])]
NumCu = Annotated[int | None, Query(ge=1, le=MAX_CU, description="The number of compute units")]
Offset = Annotated[int, Query(ge=0, le=MAX_COUNT)]
