"""A driver command that was typed without quotes gets an error that shows it with them."""

import re
import shlex
from collections.abc import Collection, Sequence
from itertools import pairwise, takewhile
from typing import Any

from typer.core import TyperGroup

_PROGRAM = re.compile(r"(\S*/)?(miopendriver|test_conv[23]d)", re.IGNORECASE)
_OPERATION = re.compile(r"(conv|bnorm|groupnorm|cbainfer)\w*", re.IGNORECASE)
_LOOSE_PASSWORD = re.compile(r"password=(?!.*\s(?:host|dbname|user)=)")


class Commands(TyperGroup):
    def resolve_command(self, ctx: Any, args: list[str]) -> Any:
        name, command, words = found = super().resolve_command(ctx, args)
        before_dashes = takewhile("--".__ne__, words)  # the rest is the program that `exec` runs
        if any(map(_LOOSE_PASSWORD.match, before_dashes)):  # a usage error would print it
            from finfarm.core import RefusedError

            raise RefusedError('put the connection string in quotes: --db "host=HOST dbname=NAME …"')
        if command and any(parameter.name == "inputs" for parameter in command.params):
            own = {flag for parameter in command.get_params(ctx) for flag in parameter.opts}
            if corrected := quoted(words, own):
                from finfarm.core import RefusedError

                raise RefusedError(
                    f"put the driver command in quotes: finfarm {name} {shlex.join(corrected)}"
                )
        return found


def quoted(words: Sequence[str], own: Collection[str]) -> list[str] | None:
    """The words with a loose driver command made one, if there is any. It ends at the first of our `own` flags."""

    def ours(word: str) -> bool:
        return word.partition("=")[0] in own

    for at, (word, following) in enumerate(pairwise(words)):
        foreign = re.fullmatch(r"--?\w\S*", following) and not ours(following)
        named = _PROGRAM.fullmatch(word) and _OPERATION.fullmatch(following)
        if named or (foreign and (_PROGRAM.fullmatch(word) or _OPERATION.fullmatch(word))):
            end = next((end for end in range(at + 1, len(words)) if ours(words[end])), len(words))
            return [*words[:at], " ".join(words[at:end]), *words[end:]]
    return None
