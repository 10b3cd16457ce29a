"""Parses the Markdown documentation."""

import re
from functools import cache
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]


class Block(NamedTuple):
    language: str
    text: str
    line: int
    """The zero-based line number of the block's first line in the page."""


@cache
def _parse_page(page):
    return MarkdownIt().enable("table").parse(page.read_text())


def list_code_blocks(page):
    """Return the page's fenced blocks, except those that follow `<!-- not run: why -->`."""
    tokens = _parse_page(page)
    return [
        Block(token.info.strip(), token.content, token.map[0] + 1)
        for previous, token in pairwise(tokens)
        if token.type == "fence" and not previous.content.startswith("<!-- not run:")
    ]


def list_links(page):
    spans = [span for token in _parse_page(page) for span in token.children or ()]
    return [span.attrs.get("href") or span.attrs["src"] for span in spans if span.type in ("link_open", "image")]


def list_anchors(page):
    """Return the anchors that GitHub derives from the page's headings."""
    tokens = _parse_page(page)
    headings = [token.content for previous, token in pairwise(tokens) if previous.type == "heading_open"]
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}
