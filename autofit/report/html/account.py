"""The terminal's account of a run as HTML: prose that wraps to any width, apart from code that can be copied."""

import itertools
import re
import shlex
import textwrap
from pathlib import Path
from typing import NamedTuple

from autofit.records.run import Run
from autofit.report.accounts.ending import ending_text
from autofit.report.accounts.plan import plan_text
from autofit.report.accounts.training_code import paste_text
from autofit.report.html.escaping import escaped, tag
from autofit.report.terminal.text import WIDTH
from autofit.safe_text import printable

_COMMAND = re.compile(r"^( +autofit (?:search|plan) (?:.*\\\n)*.*)$", re.MULTILINE)
_NOTE = re.compile(r"^Note: (.*(?:\n  .*)*)\n?", re.MULTILINE)
_GAP = re.compile(r"(?<=\S) {2,}")
_LIST_INDENT = 2
_ENOUGH_LINES = 14
"""Paragraphs that start later, and below the code beside them, are folded to keep the charts near the top."""


class Account(NamedTuple):
    """Each is HTML, and may be empty."""

    prose: str
    code: str
    notes: str


def account_of(run: Run, folder: Path) -> Account:
    text, blocks = printable(plan_text(run)) if run.cards else ending_text(run, folder), []
    if run.best and run.best.confirmed:
        code = printable(paste_text(run, run.best, folder))
        text = text.replace(code, "")
        blocks.append(tag("h2", "Train with it") + _code_block(code))
    notes = "".join(tag("li", " ".join(note.split())) for note in _NOTE.findall(text))
    text = _NOTE.sub("", text)
    if command := _search_in(text, run):
        before, _, lead_in = text[: command.start()].rstrip().rpartition("\n\n")
        blocks.append(tag("h2", " ".join(lead_in.split()).rstrip(":")) + _code_block(textwrap.dedent(command[1])))
        text = f"{before}\n{text[command.end() :]}"
    paragraphs = list(filter(str.strip, re.split(r"\n{2,}", text)))
    starts = itertools.accumulate((each.count("\n") + 1 for each in paragraphs), initial=0)
    enough = max(_ENOUGH_LINES, "".join(blocks).count("\n") + 2 * notes.count("<li>"))
    shown = sum(start < enough for start in starts) if run.best else len(paragraphs)
    prose, rest = ("".join(map(_paragraph, part)) for part in (paragraphs[:shown], paragraphs[shown:]))
    return Account(prose + f"<details><summary>More</summary>{rest}</details>" * bool(rest), "".join(blocks), notes)


def _search_in(text: str, run: Run) -> re.Match[str] | None:
    """Find a plan's command in its text. A line that only looks like one, such as a card's name, is not for copying."""
    commands = [shlex.split(card.command) for card in run.cards if card.command]
    for found in _COMMAND.finditer(text):
        words = found[1].replace(" \\\n", " ").split()
        if any(words == shlex.join(command).split() for command in commands):
            return found
    return None


def _code_block(code: str) -> str:
    return f'<div class="code"><button type="button" hidden>Copy</button><pre>{tag("code", code)}</pre></div>'


def _paragraph(text: str) -> str:
    parts: list[str] = []
    for is_table, group in itertools.groupby(_unwrapped(text), key=lambda line: bool(_GAP.search(line))):
        lines = list(group)
        if not is_table:
            parts += [_sentence(line) for line in lines]
        else:
            parts.append(_table(lines))
    return f"<div>{''.join(parts)}</div>"


def _sentence(line: str) -> str:
    kind = "detail" if _indent(line) > _LIST_INDENT else "item" * bool(_indent(line))
    return f'<p class="{kind}">{escaped(line.strip())}</p>'


def _unwrapped(text: str) -> list[str]:
    lines: list[str] = []
    above = ""
    for line in filter(str.strip, text.splitlines()):
        if above and _continues(line, above, lines[-1]):
            lines[-1] += " " + line.strip()
        else:
            lines.append(line)
        above = line
    return lines


def _continues(line: str, above: str, start: str) -> bool:
    """If its first word had no room above, and it is not the next row of a table or the next item of a list."""
    if _GAP.search(line) or not len(above) <= WIDTH < len(above) + 1 + len(line.split()[0]):
        return False
    hang = _indent(line) - _indent(start)
    if _GAP.search(start):
        return hang > 0
    if _indent(start) == _LIST_INDENT:  # An item is `name: meaning`, and hangs.
        return hang == _LIST_INDENT or (hang == 0 and ": " not in start)
    return hang == 0 or (hang == _LIST_INDENT and not above.endswith((".", ":")))


def _indent(line: str) -> int:
    return len(line) - len(line.lstrip())


def _table(lines: list[str]) -> str:
    """Names with their values can wrap. Anything wider keeps the terminal's columns."""
    cells = [_GAP.split(line.strip()) for line in lines]
    if all(len(each) == 2 for each in cells):
        return f"<dl>{''.join(tag('dt', name) + tag('dd', value) for name, value in cells)}</dl>"
    return tag("pre", textwrap.dedent("\n".join(lines)))
