"""The manual's pages, and the examples in them."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = {path.stem: path for path in (ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md")))}


def blocks(page):
    """Each one's language and text."""
    return re.findall(r"^```(\w*)\n(.*?)^```", PAGES[page].read_text(), re.DOTALL | re.MULTILINE)


def commands(text):
    return [line for line in text.replace("\\\n", " ").splitlines() if line.strip()]


def examples(language):
    return [(page, text) for page in PAGES for found, text in blocks(page) if found == language]
