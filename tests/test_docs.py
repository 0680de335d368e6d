"""The manual's links lead somewhere, and its commands and config keys exist."""

import re
from collections import Counter
from functools import cache
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest
import typer
from markdown_it import MarkdownIt

from burnish.cli.main import app
from burnish.config.schema import SECTIONS

ROOT = Path(__file__).resolve().parents[1]
README = ROOT / "README.md"
PAGES = [README, *sorted((ROOT / "docs").glob("*.md"))]
BURNISH = typer.main.get_command(app)

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


@cache
def blocks(page):
    return MarkdownIt().enable("table").parse(page.read_text())


def tokens(page):
    return [token for block in blocks(page) for token in (block, *(block.children or []))]


def links(page):
    """Each relative link, as a path and an anchor."""
    addresses = []
    for token in tokens(page):
        addresses += [token.attrs[name] for name in ("href", "src") if name in token.attrs]
        if token.type.startswith("html"):
            addresses += re.findall(r'(?:href|src)="([^"]*)"', token.content)
    return [
        ((page.parent / unquote(link.path)).resolve() if link.path else page, link.fragment)
        for link in map(urlsplit, addresses)
        if not link.scheme
    ]


def anchors(page):
    """As GitHub names them."""
    counts = Counter(
        re.sub(r"[^\w -]", "", "".join(part.content for part in title.children)).lower()
        for opening, title in zip(blocks(page), blocks(page)[1:], strict=False)
        if opening.type == "heading_open"
    )
    return {
        name.replace(" ", "-") + (f"-{repeat}" if repeat else "")
        for name, count in counts.items()
        for repeat in range(count)
    }


def commands(page):
    """What follows `burnish` in code blocks, and in code spans that name a subcommand."""
    for token in tokens(page):
        if token.type == "fence" and token.info in ("sh", "bash", ""):
            script = token.content.replace("\\\n", " ")
            yield from re.findall(r"^(?:\w+=\S+ +)*burnish ([^#|&;\n]*)", script, re.MULTILINE)
        elif token.type == "code_inline":
            named = re.fullmatch(r"burnish ((\S+).*)", token.content)
            if named and named[2] in BURNISH.commands:
                yield named[1]


def unknown_words(line):
    command, words = BURNISH, line.split()
    while words and hasattr(command, "commands") and not words[0].startswith("-"):
        word = words.pop(0)
        if word not in command.commands:
            return [word]
        command = command.commands[word]
    known = {flag for one in command.params for flag in (*one.opts, *one.secondary_opts)}
    used = re.findall(r"(?<![^\s\[])--?[a-z][a-z-]*", " ".join(words))
    return [flag for flag in used if flag not in {*known, "--help"}]


@each_page
def test_links_and_anchors_resolve(page):
    broken = [
        f"{target.name}#{anchor}"
        for target, anchor in links(page)
        if not target.exists() or (anchor and anchor not in anchors(target))
    ]
    assert broken == []


def test_every_page_can_be_reached_from_the_readme():
    reached = [README]
    for page in reached:
        reached += {target for target, _ in links(page) if target in PAGES} - set(reached)
    assert [page.name for page in PAGES if page not in reached] == []


@each_page
def test_commands_use_only_subcommands_and_flags_that_exist(page):
    assert {line: unknown for line in commands(page) if (unknown := unknown_words(line))} == {}


def test_a_page_with_mistakes_is_caught(tmp_path):
    page = tmp_path / "page.md"
    page.write_text(
        "# `[eval]`, W&B\n# `[eval]`, W&B\n"
        '[Here](#top), <img src="a.png">, [afar](https://example.com), '
        "`burnish runs log RUN [--folow]` and `burnish run`.\n"
        "```sh\nA=1 burnish env tset x\nburnish train a--b \\\n  --dry --json  # --no\n```\n"
    )
    assert anchors(page) == {"eval-wb", "eval-wb-1"}
    assert links(page) == [(page, "top"), (tmp_path / "a.png", "")]
    assert list(map(unknown_words, commands(page))) == [["--folow"], ["tset"], ["--dry"]]


def test_the_config_page_names_every_key():
    page = (ROOT / "docs/config.md").read_text()
    named = set(re.findall(r"\w+", " ".join(re.findall(r"`([^`]+)`", page))))
    described_elsewhere = {"train.structured_outputs"}
    missing = [
        f"{section}.{key}"
        for section, settings in SECTIONS.items()
        for key in settings.model_fields
        if key not in named and section not in described_elsewhere
    ]
    assert missing == []


def test_the_bookings_example_has_the_readmes_config():
    config = next(block.content for block in blocks(README) if block.info == "toml")
    assert (ROOT / "examples/bookings/bookings.toml").read_text() == config
