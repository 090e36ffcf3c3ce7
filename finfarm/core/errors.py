"""The one exception that users are meant to see."""


class RefusedError(ValueError):
    """A request that cannot be served. The message names the cause, in the user's terms."""


def shown(value: object) -> str:
    """Someone's value, short enough for a message."""
    text = repr(value)
    return text if len(text) <= 60 else f"{text[:60]}…"
