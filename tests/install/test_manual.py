"""The manual names only commands, options, pages and files that exist, and every command."""

import argparse
import re
from pathlib import Path

import pytest

from benchmarks.interfaces.__main__ import COMMANDS, untimed
from skydiff.cli import build_parser

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
every_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def anchors(page):
    headings = re.findall(r"^#+ (.+)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@every_page
def test_links_lead_somewhere(page):
    for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / name if name else page
        assert target.exists(), name
        assert not anchor or anchor in anchors(target), f"{name}#{anchor}"


@every_page
def test_named_files_of_the_project_exist(page):
    text = page.read_text()
    paths = re.findall(r"(?<![\w/])((?:benchmarks|tests|scripts)/[\w/-]+(?:\.py)?)", text)
    paths += [module.replace(".", "/") for module in re.findall(r"-m (benchmarks[\w.]+)", text)]
    assert [path for path in paths if not ((ROOT / path).exists() or (ROOT / f"{path}.py").exists())] == []


@every_page
def test_command_lines_use_commands_and_options_that_exist(page):
    parts = page.read_text().split("```")
    code = [*parts[1::2], *(span.replace("\n", " ") for text in parts[::2] for span in text.split("`")[1::2])]
    for line in re.findall(r"(?:^|bin/)skydiff ([a-z][^\n|#>&;]*)", "\n".join(code), re.MULTILINE):
        parser, words = build_parser(None), line.split()
        while words and (branch := [a for a in parser._actions if isinstance(a, argparse._SubParsersAction)]):
            parser = branch[0].choices[words.pop(0)]
        options = {word.strip("[],").partition("=")[0] for word in words if re.match(r"\[?--?[a-z]", word)}
        assert options <= set(parser._option_string_actions), line


def test_every_command_is_in_the_manual_and_timed():
    manual = " ".join(" ".join(page.read_text().split()) for page in PAGES if page.name != "performance.md")
    assert [words for words in COMMANDS if " ".join(words) not in manual] == []
    assert untimed() == []
