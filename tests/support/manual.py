"""The manual's pages and their code."""

import re
from pathlib import Path
from types import SimpleNamespace

DOCS = Path(__file__).parents[2] / "docs"
PAGES = {path.stem: path.read_text() for path in sorted([*DOCS.glob("*.md"), DOCS.parent / "README.md"])}


def blocks(language, page):
    return re.findall(rf"```{language}\n(.*?)```", PAGES[page], re.DOTALL)


def shell_lines(page):
    """The commands in a page's shell blocks, each on one line and without its comment."""
    lines = (line for block in blocks("sh", page) for line in block.replace("\\\n", "").splitlines())
    return [command for line in lines if (command := " ".join(line.partition("#")[0].split()))]


def run_page(name, **given):
    """Run a page's Python blocks in turn, starting from the `given` variables, and return all variables."""
    for block in blocks("python", name):
        exec(block, given)
    return SimpleNamespace(**given)
