"""Extracts the code samples, commands and links from README.md and docs/."""

import re
import shlex
from dataclasses import dataclass
from itertools import groupby, pairwise

from markdown_it import MarkdownIt

from tests.support import ROOT

PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]
SEPARATORS = {"|", "||", "&&", "&", ";"}


@dataclass(frozen=True)
class CodeSample:
    location: str  # file:line
    language: str
    text: str
    is_runnable: bool  # False if the block follows `<!-- not run: the reason -->`.


def _parse_tokens(page):
    return MarkdownIt("js-default", {"html": True}).parse(page.read_text())


def _parse_inline_tokens(page):
    return [child for token in _parse_tokens(page) for child in token.children or ()]


def extract_samples(page):
    for previous, token in pairwise([None, *_parse_tokens(page)]):
        if token.type in ("fence", "code_block"):
            is_skipped = previous is not None and previous.content.startswith("<!-- not run: ")
            yield CodeSample(
                f"{page.name}:{token.map[0] + 1}", token.info.strip(), token.content, not is_skipped
            )


def extract_inline_code(page):
    return [token.content for token in _parse_inline_tokens(page) if token.type == "code_inline"]


def extract_links(page):
    targets = [token.attrs.get("href") or token.attrs.get("src") for token in _parse_inline_tokens(page)]
    targets += re.findall(r'<\w+ [^>]*\b(?:src|srcset|href)="([^"]+)"', page.read_text())
    return [target for target in targets if target and "://" not in target]


def extract_anchors(page):
    """Return the anchors of the headings, as GitHub generates them."""
    headings = [text.content for token, text in pairwise(_parse_tokens(page)) if token.type == "heading_open"]
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def split_logical_lines(script):
    """Yield each logical line of `script`, joining lines that a quote or a backslash continues."""
    pending = ""
    for line in script.replace("\\\n", "").splitlines():
        pending += line + "\n"
        try:
            argv = shlex.split(pending, comments=True)
        except ValueError:
            continue
        if argv:
            yield pending.strip()
        pending = ""
    assert not pending, f"unterminated quote in: {pending}"


def split_simple_commands(line):
    """Yield the argv of each command in `line`, without assignments, redirections or `.venv/bin/`."""
    lexer = shlex.shlex(line, posix=True, punctuation_chars="|&;<>")
    lexer.whitespace_split = True
    for is_separator, group in groupby(lexer, SEPARATORS.__contains__):
        argv = list(group)
        while argv and re.match(r"\w+=", argv[0]):
            del argv[0]
        if argv and not is_separator:
            end = next(
                (index for index, argument in enumerate(argv) if argument[:1] in ("<", ">")), len(argv)
            )
            yield [argv[0].removeprefix(".venv/bin/").removeprefix("./"), *argv[1:end]]
