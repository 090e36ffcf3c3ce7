"""The examples in the README and docs/ run, their commands exist, and their links lead somewhere.

A block is an example if it is indented or fenced as `sh` (both are shell), or fenced as `python`. A page's examples
run in order, and share only files. One that cannot run on a CPU host has `<!-- not run: WHY -->` before it.
"""

import os
import re
import shutil
import subprocess
import sys
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import pytest
from markdown_it import MarkdownIt
from typer.main import get_command

from benchmarks.farm import ROOT, Farm
from finfarm.cli import app

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
FIRST_READ = {"README.md", "custom-kernels.md", "rest.md"}  # .ci/full runs the other pages' examples
LANGUAGES = {"": "sh", "sh": "sh", "python": "python"}
ILLUSTRATIONS = {"text", "json", "toml", "sql", "cpp"}
SERVE = re.compile(r"(?m)^finfarm serve\b.*")

# Two tunings on a busy CPU may differ, so `diff` may say that one is slower.
FINFARM = """#!/bin/sh
python -P -m finfarm "$@" || { status=$?; [ "$1 $status" = "diff 1" ] || exit $status; }
"""


class Example(NamedTuple):
    where: str
    language: str
    code: str
    runs: bool


def tokens(page):
    return MarkdownIt().enable("table").parse(page.read_text())


def spans(page):
    return [span for token in tokens(page) for span in token.children or ()]


def examples(page):
    return [
        Example(
            f"{page.name}:{block.map[0] + 1}",
            LANGUAGES[block.info],
            block.content,
            runs=not re.fullmatch(r"<!-- not run: .+ -->\n", before.content),
        )
        for before, block in pairwise(tokens(page))
        if block.type in ("code_block", "fence") and block.info not in ILLUSTRATIONS
    ]


def checkout(folder):
    """Copy what the examples use, and give an environment in which they write only there."""
    for name in ("finfarm", "examples"):
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, folder)
    (folder / ".curlrc").write_text("fail-with-body\nno-progress-meter\nnoproxy = *\n")
    (folder / "bin").mkdir()
    (folder / "bin/finfarm").write_text(FINFARM)
    (folder / "bin/finfarm").chmod(0o755)
    return {
        "PATH": f"{folder}/bin:{Path(sys.executable).parent}:{os.environ['PATH']}",
        "PYTHONPATH": f"{ROOT}:{folder}/site",
        "FINFARM_DB": f"{folder}/finfarm.db",
        "CUDA_VISIBLE_DEVICES": "",
        "CURL_HOME": str(folder),
        "PIP_COMPILE": "0",
        "PIP_TARGET": f"{folder}/site",
        **dict.fromkeys(("PIP_NO_INDEX", "PIP_NO_DEPS", "PIP_NO_CACHE_DIR"), "1"),
        "PIP_NO_BUILD_ISOLATION": "0",  # pip reads this one backwards
    }


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(
            page, id=page.name, marks=pytest.mark.slow if page.name in FIRST_READ else pytest.mark.full
        )
        for page in PAGES
        if any(each.runs for each in examples(page))
    ],
)
def test_the_examples_run(page, tmp_path):
    runnable = [each for each in examples(page) if each.runs]
    text = SERVE.sub("", "".join(each.code for each in runnable))
    assert set(re.findall(r"\w+://([\w.:-]+)", text)) <= {"localhost:8000"}, "an example names another host"
    if "import torch" in text:
        pytest.importorskip("torch")
    environment = os.environ | checkout(tmp_path) | {"FINFARM_DEVICE": "cpu"}

    with Farm(tmp_path, environment["FINFARM_DB"], device="cpu") as farm:
        if re.search(r":8000|finfarm jobs|Client\(", text):
            farm.serve().wait_for("worker started")  # on a free port, in place of the page's `finfarm serve`
            environment["FINFARM_SERVER"] = farm.url
        for where, language, code, _ in runnable:
            code = SERVE.sub("", code)
            code = re.sub(r"(http://)?(localhost|127\.0\.0\.1):8000", farm.url, code)
            program = ["bash", "-exo", "pipefail"] if language == "sh" else [sys.executable, "-P"]
            print(f"running {where}", flush=True)
            subprocess.run([*program, "-c", code], cwd=tmp_path, env=environment, check=True, timeout=600)


def unknown_words(line):
    """Those of the subcommands and flags in `finfarm …` that the command line lacks."""
    command, words = get_command(app), re.sub(r"\"[^\"]*\"|[][]", " ", line).split()[1:]
    while hasattr(command, "commands") and words and re.fullmatch(r"[a-z][a-z-]*", words[0]):
        if words[0] not in command.commands:
            return words[:1]
        command = command.commands[words.pop(0)]
    flags = {"--help", *(flag for each in command.params for flag in each.opts + each.secondary_opts)}
    return [word for word in words if re.match(r"--?[a-z]", word) and word not in flags]


def test_unknown_words_are_noticed():
    assert unknown_words('finfarm tune "conv -n 2" [--budget SECONDS] [--fast]') == ["--fast"]
    assert unknown_words("finfarm jobs erase ID") == ["erase"]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_commands_exist_in_prose_and_in_examples_that_are_not_run(page):
    quoted = [span.content for span in spans(page) if span.type == "code_inline"]
    text = "\n".join(quoted + [each.code for each in examples(page) if each.language == "sh"])
    for line in re.findall(r"(?<![\w/.-])finfarm [^\n#;&]+", text.replace("\\\n", "")):
        assert not unknown_words(line.partition(" | ")[0]), line
    for module in re.findall(r"python (?:-m )?benchmarks[./](\w+)", text):
        assert (ROOT / f"benchmarks/{module}.py").exists()
    assert not re.search(r"pip install[^\n&]* ['\"]?finfarm\b", text), "finfarm is not on PyPI"
    for each in examples(page):
        if each.language == "python":
            compile(each.code, each.where, "exec")


def anchors(page):
    """As GitHub makes them."""
    titles = (title.content for opening, title in pairwise(tokens(page)) if opening.type == "heading_open")
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


def links(page):
    """The files that a page names, each with its anchor."""
    targets = [span.attrs.get("href") or span.attrs.get("src") for span in spans(page)]
    parts = [target.partition("#") for target in targets if target and "://" not in target]
    return [((page.parent / name).resolve() if name else page, anchor) for name, _, anchor in parts]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_links_resolve(page):
    for file, anchor in links(page):
        assert file.exists() and (not anchor or anchor in anchors(file)), f"{file}#{anchor}"


def test_the_readme_leads_to_every_page():
    assert (opening := ROOT / "docs/README.md") in {file for file, _ in links(PAGES[0])}
    assert set(PAGES[1:]) <= {file for file, _ in links(opening)} | {opening}
