"""MkDocs hooks that let one set of pages work both in the repository and as a site.

Pages link to files outside docs/ by their real paths. Each such file becomes a page of the site.
"""

import html
import os
import re
from pathlib import Path

from latex2mathml.converter import convert
from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files
from mkdocs.structure.pages import Page

DOCS = Path(__file__).resolve().parent
ROOT = DOCS.parent
TOP_PAGES = {
    "index.md": ROOT / "README.md",
    "contributing.md": ROOT / "CONTRIBUTING.md",
    "changelog.md": ROOT / "CHANGELOG.md",
}
_LINK = re.compile(r"(?<=\]\()[\w./-]+(?=[)#])")
_MATH = re.compile(r'<(span|div) class="arithmatex">\s*\\[(\[](.*?)\\[)\]]\s*</\1>', re.DOTALL)


def _address(file: Path) -> str:
    """Where a file of the repository is in the site."""
    if file.is_relative_to(DOCS):
        return file.relative_to(DOCS).as_posix()
    tops = {path: address for address, path in TOP_PAGES.items()}
    return tops.get(file, f"source/{file.relative_to(ROOT).as_posix()}.md")


def on_files(files: Files, config: MkDocsConfig) -> Files:
    linked = {
        (page.parent / link).resolve()
        for page in (*TOP_PAGES.values(), *DOCS.rglob("*.md"))
        for link in _LINK.findall(page.read_text(encoding="utf-8"))
    }
    for file in sorted(linked | {*TOP_PAGES.values()}):
        if file.is_file() and not file.is_relative_to(DOCS):
            text = file.read_text(encoding="utf-8")
            if file.suffix != ".md":
                title = f"# `{file.relative_to(ROOT).as_posix()}`"
                text = f"{title}\n\n````{file.suffix[1:]}\n{text}````\n"
            files.append(File.generated(config, _address(file), content=text))
    return files


def on_page_markdown(markdown: str, page: Page, **_: object) -> str:
    address = page.file.src_uri
    if address.startswith("source/"):
        return markdown
    folder = TOP_PAGES.get(address, DOCS / address).parent

    def in_site(link: re.Match[str]) -> str:
        target = DOCS / _address((folder / link[0]).resolve())
        return Path(os.path.relpath(target, (DOCS / address).parent)).as_posix()

    return _LINK.sub(in_site, markdown)


def on_page_content(content: str, **_: object) -> str:
    """Equations become MathML, which browsers draw without loading a script."""

    def mathml(math: re.Match[str]) -> str:
        return convert(html.unescape(math[2]), display="block" if math[1] == "div" else "inline")

    return _MATH.sub(mathml, content)
