"""The one exception that users are meant to see."""

from collections.abc import Mapping, Sequence


class RefusedError(ValueError):
    """A request that cannot be served. The message names the cause, in the user's terms."""


def check_positive(sizes: Mapping[str, Sequence[int]]) -> None:
    """`sizes` has the values under what a message calls them."""
    for what, values in sizes.items():
        if min(values) < 1:
            raise RefusedError(f"the {what} must be at least 1, not {min(values)}")


def shown(value: object) -> str:
    """Someone's value, short enough for a message."""
    text = repr(value)
    return text if len(text) <= 60 else f"{text[:60]}…"
