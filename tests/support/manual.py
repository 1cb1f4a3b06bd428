"""The manual's pages and their code."""

import re
from pathlib import Path

DOCS = Path(__file__).parents[2] / "docs"
PAGES = {path.stem: path.read_text() for path in sorted([*DOCS.glob("*.md"), DOCS.parent / "README.md"])}


def blocks(language, page):
    return re.findall(rf"```{language}\n(.*?)```", PAGES[page], re.DOTALL)
