"""Hooks for MkDocs that put the READMEs and the changelog on the site, so that their links are checked too."""

import os
import re
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files
from mkdocs.structure.pages import Page

ROOT = Path(__file__).resolve().parent.parent
DOCS = ROOT / "docs"
OWN_PAGES = {ROOT / "README.md": "index.md", ROOT / "CHANGELOG.md": "changelog.md", ROOT / "LICENSE": "license.txt"}
"""The files outside docs/ that become pages, with their paths on the site."""
INTRODUCTIONS = {readme: f"api/{readme.parent.name}.md" for readme in ROOT.glob("packages/*/README.md")}
"""Each layer's README opens that layer's page of the API reference."""

_RELATIVE_LINK = re.compile(r"(?<=\]\()(?!\w+:)[^)#\s]+(?=[)#])")


def on_files(files: Files, config: MkDocsConfig) -> None:
    """Add the pages that come from outside docs/."""
    for source, page in OWN_PAGES.items():
        files.append(File.generated(config, page, content=_relocated(source, page)))


def on_page_markdown(markdown: str, page: Page, **_: object) -> str:
    """Put a layer's README above its docstrings."""
    readmes = [_relocated(source, path) for source, path in INTRODUCTIONS.items() if path == page.file.src_uri]
    return "\n".join([*readmes, markdown])


def _relocated(source: Path, page: str) -> str:
    """Return the text of `source`, with its links made relative to `page`."""

    def relocate(link: re.Match[str]) -> str:
        target = (source.parent / link[0]).resolve()
        if on_site := (OWN_PAGES | INTRODUCTIONS).get(target):
            target = DOCS / on_site
        return Path(os.path.relpath(target, (DOCS / page).parent)).as_posix()

    # The odd parts are code blocks, in which `table[name](argument)` is not a link.
    parts = re.split(r"(```.*?```)", source.read_text(encoding="utf-8"), flags=re.DOTALL)
    return "".join(part if number % 2 else _RELATIVE_LINK.sub(relocate, part) for number, part in enumerate(parts))
