"""Finds what one line holds: commands, keys, or text that looks like a command and cannot be read."""

import re
from collections.abc import Iterator
from difflib import get_close_matches
from functools import lru_cache
from typing import Literal, NamedTuple

from finfarm.core.errors import shown
from finfarm.core.registry import driver_commands, is_key, operations
from finfarm.formats.continuation import MAX_COMMAND, is_comment, unquoted
from finfarm.formats.text import wrong_encoding

FLAG = re.compile(r"--?[^\s\d.-]")

_OTHER_OPERATIONS = (  # MIOpenDriver's, without their types
    *("activ", "adam", "adamw", "addlayernorm", "ampadam", "ampadamw", "argmax", "cat", "ctc", "dropout"),
    *("gemm", "getitem", "glu", "kthvalue", "layernorm", "lrn", "multimarginloss", "pool", "prelu", "reduce"),
    *("reducecalculation", "reduceextreme", "rnn", "rnn_seq", "rope", "softmarginloss", "softmax", "sum"),
    *("t5layernorm", "tensorop", "transformersadamw", "transformersampadamw"),
)
_OTHER = rf"(?:{'|'.join(_OTHER_OPERATIONS)})(?:b?fp\d+|int8)?"
_PAIR = r"(?:-[a-z]|--[a-z_]+)[\s=]+(?:\d+|conv|trans|N[CDHW]+)\b"  # a flag and its value
_SHORT_PAIR = r"-[a-z]\s+\d+"
_MARKUP = r"[\W\d]*+"  # a bullet, a list's number, a prompt

_PROGRAM = re.compile(r"(miopendriver|test_conv[23]d)(?:\.exe)?[\"']?:?(?=\s|$)", re.IGNORECASE)
_CALL = re.compile(r"miopen(?:find)?convolution(forward|backwarddata|backwardweights)")
_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
_PLAIN = str.maketrans({"–": "-", "−": "-", "—": "--", **dict.fromkeys("\"'“”‘’\u200b\ufeff")})
_SHELL_SYNTAX = re.compile(  # a redirection, a continuation mark within a line, an escaped flag's backslash
    r"\s[12&]?[<>]+(?:&\d|\s*[^\s|;&-][^\s|;&]*|\s*$)|\s[\\`^](?=\s+-)|(?<=\s-)\\"
)
_COMMAND_END = re.compile(r"\s#(?=\s|$|\w)|[|;`]|(?<!\s-)&|\\n")

_HAS_FLAG = re.compile(r"[-–—−](?<!\w.)[^\W\d]")
_FIRST_FLAG = re.compile(rf"(?:[^\w-]|- )*+(?:\d+\s+)?(?:{_PAIR}|--(?:epilogue|disable-))", re.IGNORECASE)
_PREFIXED_FLAGS = re.compile(rf"\]:?(?:\s+{_SHORT_PAIR})+\s*$", re.IGNORECASE)
_SIZES = re.compile(r"-n[\s,]+\d+[\s,]+-c[\s,]+\d+[\s,]+-|-H[\s,]+\d+[\s,]+-W[\s,]+\d")
_ANY_COMMAND = re.compile(
    rf"{_MARKUP}(?=[a-z]\w*(?:\s+{_SHORT_PAIR}){{2}}(?:\s+{_SHORT_PAIR}|\s*$))", re.IGNORECASE
)
_MISTYPED = re.compile(  # a word, then a flag that may lack its dash or a space
    rf"{_MARKUP}([a-z]\w*+)(?:\s*-\s*[a-z]|\s*--\w+|\s+[a-z]|\s+\S+\s+-[a-z])[\s=]+\d", re.IGNORECASE
)
_ASCII_FLAG = re.compile(r"-(?:(?<!\w-)[a-z]|[a-z][\s=]+\d)")
_FLAG_WITHOUT_DASH = re.compile(r" [a-z] +\d")

_HAS_KEY = re.compile(r"x\d+[-x]\d")
_LONG_WORD = re.compile(r"\b[^\W_][\w-]{23,400}", re.ASCII)
_LEADING_KEY = re.compile(r"\W*+(?:\d+[.):]?\s+)?([^\s=\"'`,]++)(?:\s*=|\W*$)")
_FIND_KEY_START = re.compile(r"(?:\d+-){3,4}\d+x\d")


class Spelling(NamedTuple):
    """`text` is a command's words, a key, another operation's name, or a fault's message.

    A "mention" is a key among other text. `call` is "logged" if MIOpen's logger printed the command, or the pass
    that its prefix names.
    """

    kind: Literal["command", "key", "mention", "skipped", "fault"]
    text: str
    call: str = ""


class Finder:
    """Knows the commands of the operations that are installed."""

    def __init__(self) -> None:
        self._driver = driver_commands()
        self._own = [  # users' operations never follow MIOpenDriver's name, since it may have the same commands
            name for each in operations().values() if not each.in_driver for name in each.commands
        ]
        self._key_patterns = [each.key_pattern for each in operations().values()]
        ours = "|".join([rf"(?:{'|'.join(self._driver)})\w*", *self._own])
        other = rf"{_OTHER}(?=\s+(?:--\w|-\w\s+\d))"  # not a shell's `cat -n FILE`
        starts = [rf"(?:{ours})\s+--?[^\s-]", other, *(rf"{name}\s*$" for name in self._own)]
        self._at_start = re.compile(rf"{_MARKUP}(?={'|'.join(starts)})", re.IGNORECASE)
        pair = r"\s+--?[^\s\d.-]\w*[\s=]+\w+"
        self._within = re.compile(rf"(?<![\w.-])(?=(?:{ours}|{other}){pair}(?:{pair}|\W*$))", re.IGNORECASE)
        self._named_again = lru_cache(maxsize=8000)(self._named)
        self._mention_again = lru_cache(maxsize=8000)(_mention)
        self._is_near_command = lru_cache(maxsize=1000)(
            lambda word: get_close_matches(word, [*self._driver, *self._own], 1, cutoff=0.75)
        )

    def find(self, line: str) -> list[Spelling]:
        """This runs for every line of a log, so string methods come first: they are far quicker than patterns."""
        if "\x1b" in line:
            line = _COLOUR.sub("", line)
        prefix, _, logged_text = line.partition("Command [LogCmd")
        if (
            0 < len(logged_text) <= MAX_COMMAND
            and "Driver" not in prefix
            and (found := self._named_again(logged_text, "logged"))
        ):
            return found  # the usual line of a large log
        lower = line.replace("İ", "I").lower()  # the one letter whose lower case is longer
        logged = "command [" in lower
        if not logged and ("#" in line or "//" in line) and is_comment(line):
            return []
        first = 0 if "test_conv" in lower else lower.find("miopendriver")
        call = "logged" if logged else match[1] if first >= 0 and (match := _CALL.search(lower)) else ""
        if first >= 0 and (
            found := (self._named_again if len(line) <= MAX_COMMAND else self._named)(line[first:], call)
        ):
            before = None if call else self._within.search(line, 0, first)
            return [*self._commands(line[before.end() : first], call), *found] if before else found
        if not (logged or self._own) and line.isascii() and not _may_hold_anything(lower):
            return []
        if cause := wrong_encoding(line):
            return [Spelling("fault", cause)]
        found = self._unnamed(line, call) or self._keys(line)
        if not found and "command [logcmd" in lower:
            return [Spelling("fault", "the logged command is cut off")]
        return found

    def holds_command(self, line: str) -> bool:
        """Whether flags that came after this line would belong to a command in it."""
        return any(each.kind in ("command", "skipped") for each in self.find(f"{line} --iter 1"))

    def _named(self, line: str, call: str) -> list[Spelling]:
        """The commands that follow a program's name."""
        parts = _PROGRAM.split(line)
        found: list[Spelling] = []
        for program, text in zip(parts[1::2], parts[2::2], strict=True):
            text = text[: 2 * MAX_COMMAND].translate(_PLAIN)
            name, following = [*text.lower().split(maxsplit=2), "", ""][:2]
            if program.lower() != "miopendriver":  # a test program, which is a command by itself
                if name.startswith("--"):
                    found += self._commands(f"{program} {text}".replace(",", " "), call)
            elif name.startswith(self._driver):
                found += self._commands(text, call, of_driver=True)
            elif name.startswith(_OTHER_OPERATIONS) or (call and name.isalnum()):
                found.append(Spelling("skipped", name[:40]))
            elif name[:1].isalpha() and FLAG.match(following):
                found += self._commands(text, call, of_driver=True)
            else:  # prose, a build log, or a mistyped command
                found += self._unnamed(text, call)
        return found

    def _unnamed(self, line: str, call: str) -> list[Spelling]:
        """The commands that have no program's name in front, and flags that have no command."""
        if has_flag := bool(_HAS_FLAG.search(line)):
            line = line.translate(_PLAIN)
        if (has_flag or self._own) and (match := self._at_start.match(line) or self._within.search(line)):
            return list(self._commands(line[match.end() :], call))
        if (match := _MISTYPED.match(line)) and self._is_near_command(match[1].lower()):
            return list(self._commands(line[match.start(1) :], call))
        if not has_flag:
            return []
        if _FIRST_FLAG.match(line) or _PREFIXED_FLAGS.search(line):
            return [Spelling("fault", f"these flags belong to no command: {shown(unquoted(line))}")]
        if match := _ANY_COMMAND.match(line):
            return list(self._commands(line[match.end() :], call))
        if match := _SIZES.search(line):
            flags = shown(line[match.start() :])
            return [Spelling("fault", f"no command was recognised in front of the flags {flags}")]
        return []

    def _commands(self, text: str, call: str, of_driver: bool = False) -> Iterator[Spelling]:
        """The command at the start of the text, and those that a shell would run after it."""
        text = _SHELL_SYNTAX.sub(" ", text).strip()
        while text:
            end = _COMMAND_END.search(text)
            command, rest = (text[: end.start()], text[end.end() :]) if end else (text, "")
            if end and end[0].endswith("#"):
                rest = ""
            name, _, flags = " ".join(command.rstrip(" \t,.])}").split()).partition(" ")
            name = name.lower()
            if len(command) > MAX_COMMAND:
                yield Spelling("fault", f"the command is longer than {MAX_COMMAND} characters")
            elif end and _FIRST_FLAG.match(rest):
                yield Spelling("fault", f"the command ends at {shown(end[0])}, but more flags follow")
            elif re.fullmatch(_OTHER, name) and (of_driver or name not in self._own):
                yield Spelling("skipped", name)
            else:
                yield Spelling("command", f"{name} {flags}", call)
            following = self._within.search(rest)
            text, of_driver = rest[following.end() :] if following else "", False

    def _keys(self, line: str) -> list[Spelling]:
        if (match := _LEADING_KEY.match(line)) and any(
            each.fullmatch(match[1]) for each in self._key_patterns
        ):
            return [Spelling("key", match[1])]
        if not _HAS_KEY.search(line):
            return []
        words = dict.fromkeys(_LONG_WORD.findall(line))
        return [each for word in words if (each := self._mention_again(word))]


def _may_hold_anything(lower: str) -> bool:
    """Rejects most of a log's other output quickly: each pattern starts with one fixed character."""
    return (
        bool(_ASCII_FLAG.search(lower) or _FLAG_WITHOUT_DASH.search(lower) or _HAS_KEY.search(lower))
        or "\0" in lower
    )


def _mention(word: str) -> Spelling | None:
    if is_key(word):
        return Spelling("mention", word)
    return Spelling("fault", f"malformed key {shown(word)}") if _FIND_KEY_START.match(word) else None
