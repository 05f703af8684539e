"""The commands, Python blocks and links of the README and the docs."""

import json
import re
import shlex
import textwrap
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]

_FENCED = r"(?ms:^ *```(?P<language>\w*)\n(?P<block>.*?)^ *```$)"
_INDENTED = r"(?<=\n)\n(?P<indented>(?: {4}.*\n+)+?)(?=\n?(?:\S|\Z))"
_CODE = re.compile(rf"{_FENCED}|{_INDENTED}|`(?P<inline>[^`]+)`")
_COMMAND = re.compile(r" *(?:\$ )?(?:scripts/|python -m )?(autofit .*)")


class Example(NamedTuple):
    """One `autofit` command, or one block of Python."""

    page: Path
    line: int
    text: str
    is_python: bool = False

    @property
    def place(self):
        return f"{self.page.name}:{self.line}"

    @property
    def arguments(self):
        return shlex.split(self.text, comments=True)[1:]


def examples_in(page):
    """Yield a page's examples in order. A command may be a line of any block, or stand within a sentence."""
    text = page.read_text()
    for code in _CODE.finditer(text):
        line = text.count("\n", 0, code.start()) + 1
        block = textwrap.dedent(code["block"] or code["indented"] or "")
        if _is_python(block, code["language"]):
            yield Example(page, line, block, is_python=True)
            continue
        lines = block.replace("\\\n", " ").splitlines()
        if code["inline"]:
            lines = [" ".join(code["inline"].split())]
        for each in lines:
            if command := _COMMAND.fullmatch(each):
                yield Example(page, line, command[1])


def _is_python(block, language):
    """A block that names no language is Python if a line of it imports, or calls the package or a result."""
    if language:
        return language in ("python", "py")
    return bool(re.search(r"(?m)^(import \w|from [\w.]+ import |(\w+ = )?(autofit|result)\.\w+\()", block))


def anchors_in(page):
    """Return the anchors that GitHub gives a page's headings."""
    headings = re.findall(r"(?m)^#+ (.+)", re.sub(_FENCED, "", page.read_text()))
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def links_in(file):
    """Yield the file and the anchor of each link. Source names a page by its path from the root."""
    text = file.read_text()
    if file.suffix == ".ipynb":
        text = "\n".join("".join(cell["source"]) for cell in json.loads(text)["cells"])
    if file.suffix in (".md", ".ipynb"):
        for path, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", re.sub(_FENCED, "", text)):
            yield file.parent / path if path else file, anchor
    for path, anchor in re.findall(r"\b(docs/[\w-]+\.md)#?([\w-]*)", text):
        yield ROOT / path, anchor
