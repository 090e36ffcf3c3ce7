"""The small edits that turn a kernel into a mutant.

They are found with regular expressions, which rely on the kernels' formatting: a binary operator has a space on
each side, and a template's angle brackets have none. An edit that does not compile is counted and passed over.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from finfarm.backends.clang import Clang

PARENTHESES = r"\((?:[^()]|\((?:[^()]|\((?:[^()]|\([^()]*\))*\))*\))*\)"
BARRIER = r"[\w.\[\]]*(?:sync\b|syncthreads|wait|arrive|fence|commit)[\w<> -]*" + PARENTHESES + ";"
ASSIGNMENT = rf"[\w.*]+(?:\[[^;]*\])?(?:\.\w+)? [-+*&|^]?= (?:[^;{{()]|{PARENTHESES})+"
CALL = rf"[\w.:]+(?:<[^;]*>)?{PARENTHESES}"
STATEMENT = (  # but no declaration, and no part of a loop's header
    r"(?:^ +|(?<=[;{)] )|(?<=else ))(?!(?:if|for|while|static_assert|UNROLL|_Pragma)\b)"
    rf"(?:{ASSIGNMENT}|{CALL}|return|continue|break);(?![^(]*\))"
)
SWAPPED_NAMES = [("_H", "_W"), ("_D", "_H"), (".h", ".w"), ("row", "column"), ("ROW", "COLUMN"), ("_M", "_N")]

# For each kind of edit: a pattern, and its replacements. `&& true |` cancels the condition that follows it.
RULES = {
    "operator": [
        (r" \+ ", [" - "]),
        (r" - ", [" + "]),
        (r" \* ", [" + "]),
        (r" / ", [" % "]),
        (r" % ", [" / "]),
        (r" [+&|^]= ", [" = "]),
        (r" == ", [" != ", " >= "]),
        (r" != ", [" == "]),
        (r" && ", [" || "]),
        (r" [&^] ", [" | "]),
        (r" << ", [" >> "]),
        (r" >> ", [" << "]),
        (r"\blesser\b", ["greater"]),
        (r"\bgreater\b", ["lesser"]),
        (r"\bceil_div\(", ["-1 + ceil_div(1 + "]),
    ],
    "bound": [
        (r" < ", [" <= ", " < -1 + "]),
        (r" <= ", [" < ", " <= 1 + "]),
        (r" > ", [" >= ", " > 1 + "]),
        (r" >= ", [" > ", " >= -1 + "]),
        (r" [-+] 1\b", [""]),
        (r"(?<![\w.])\d+(?![\w.\"])", [r"(\g<0> + 1)", r"(\g<0> - 1)"]),
    ],
    "guard": [
        (rf"\bif {PARENTHESES}(?= (?:return|continue|break))", ["if (false)"]),
        (rf"\bif {PARENTHESES}(?! (?:return|continue|break))", ["if (true)"]),
        (r" && ", [" && true | ", " | true && "]),
        (r" \|\| ", [" || false && ", " && false || "]),
        (r" \? ", [" || true ? ", " && false ? "]),
    ],
    "index": [
        (r"(?<=[\w\]])\[([^][A-Z]+)\]", ["[0]", r"[(\1) ^ 1]"]),
        (r" \+ [a-z][\w.]*(?=[],;)]| [-+])", [""]),
        *((re.escape(old) + r"\b", [new]) for pair in SWAPPED_NAMES for old, new in (pair, pair[::-1])),
    ],
    "rounding": [
        (r"\bfloat(" + PARENTHESES + ")", [r"float(half\1)", r"float(bfloat16\1)"]),
        (r"((?:\bfloat \w+ |(?:sum|total)[\w\[\]]* \+)= )([^;,]+);", [r"\1half(\2);", r"\1bfloat16(\2);"]),
    ],
    "statement": [(STATEMENT, ["{}"])],
    "barrier": [(BARRIER, ["{}"])],
}


@dataclass(frozen=True)
class Edit:
    kind: str
    place: str  # file:line
    row: int  # in the text with its includes pasted in
    before: str
    after: str

    def apply(self, text: str) -> str:
        lines = text.splitlines()
        lines[self.row] = self.after
        return "\n".join(lines)

    def __str__(self) -> str:
        return f"{self.place} ({self.kind})\n  - {self.before.strip()}\n  + {self.after.strip()}"


def edits(text: str, live: set[str]) -> list[Edit]:
    """Every edit of the lines of `text` whose places are in `live`."""
    found = {}
    for row, place, line in _lines(text):
        code = line.partition("//")[0].rstrip()
        if place not in live or re.match(r"\s*(#|static_assert)", code):
            continue
        for kind, rules in RULES.items():
            for pattern, replacements in rules:
                for match in re.finditer(pattern, code):
                    for replacement in replacements:
                        after = code[: match.start()] + match.expand(replacement) + code[match.end() :]
                        found[row, after.strip()] = Edit(kind, place, row, code, after)
    return [edit for edit in found.values() if edit.after != edit.before]


def live_lines(source: str) -> set[str]:
    """The places in a complete source that give instructions, or constants that the preprocessor keeps.

    The prelude and the headers named cpu*.h are left out: on the CPU they stand in for the hardware.
    """
    flags = ("-x", "c++", "-DSHARED_LIMIT=0", "-w")
    clang = Clang.bundled()
    assembly = clang.assembly(source, (*flags, "-O0", "-gline-tables-only"))
    places = set(re.findall(r"\.loc\s.*\s(\S+:\d+):\d+$", assembly, re.MULTILINE))
    preprocessed = clang.assembly(source, (*flags, "-E"))
    places |= {place for _, place, line in _lines(preprocessed) if re.search(r"constexpr \w+ \w+ =", line)}
    return {place for place in places if not re.search(r"^prelude/|/cpu\w*\.h", place)}


def _lines(text: str) -> Iterator[tuple[int, str, str]]:
    """Each line's row, its place by the #line directives, and its text."""
    file, number = "", 1
    for row, line in enumerate(text.splitlines()):
        if marker := re.match(r'#(?:line)? (\d+) "(.*)"', line):
            number, file = int(marker[1]), marker[2]
        else:
            yield row, f"{file}:{number}", line
            number += 1
