"""The one exception that users are meant to see."""


class RefusedError(ValueError):
    """A request that cannot be served. The message names the cause, in the user's terms."""
