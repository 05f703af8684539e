"""A document as HTML. The page shows its code and its notes beside the prose."""

from collections.abc import Sequence
from typing import NamedTuple, assert_never

from autofit import shell_text
from autofit.report.document import (
    Block,
    Bullets,
    Code,
    Command,
    Definitions,
    Document,
    Inset,
    Lines,
    Notes,
    Paragraph,
    Section,
    Table,
)
from autofit.report.html.escaping import escaped, tag, tag_if_any
from autofit.report.terminal.text import WIDTH, render_text

_LEAST_LINES_SHOWN = 14


class AccountHtml(NamedTuple):
    """The three parts of the page that a document fills. Each may be empty."""

    prose: str
    code: str
    notes: str


def render_html(document: Document, *, may_fold: bool) -> AccountHtml:
    """Render a document. With `may_fold`, prose that is longer than the code and notes beside it ends in "More"."""
    prose: Document = []
    code: Section = []
    notes: Section = []
    for section in document:
        prose_blocks: Section = []
        for block in section:
            if isinstance(block, Code | Command):
                code.append(block)
            elif isinstance(block, Notes):
                notes.append(block)
            else:
                prose_blocks.append(block)
        if prose_blocks:
            prose.append(prose_blocks)

    shown = _sections_within(prose, max(_LEAST_LINES_SHOWN, _height(code + notes))) if may_fold else len(prose)
    prose_html = _sections(prose[:shown])
    if folded := prose[shown:]:
        prose_html += f"<details><summary>More</summary>{_sections(folded)}</details>"
    return AccountHtml(prose=prose_html, code=_blocks(code), notes=_blocks(notes))


def _height(section: Section) -> int:
    """Return the lines that a section takes in a terminal, which is about as wide as its column on the page."""
    return len(render_text([section]).splitlines())


def _sections_within(document: Document, lines: int) -> int:
    """Return how many sections start within so many lines."""
    start = 0
    for count, section in enumerate(document):
        if start >= lines:
            return count
        start += _height(section)
    return len(document)


def _sections(document: Document) -> str:
    return "".join(f"<div>{_blocks(section)}</div>" for section in document)


def _blocks(section: Section) -> str:
    return "".join(_block(block) for block in section)


def _block(block: Block) -> str:
    match block:
        case Paragraph():
            return tag("p", block.text)
        case Inset():
            return tag("p", block.text, "inset")
        case Bullets():
            return _list([escaped(item.text) + tag_if_any("p", item.detail, "detail") for item in block.items])
        case Lines():
            return _list([escaped(line) for line in block.lines])
        case Definitions():
            return f"<dl>{''.join(tag('dt', name) + tag('dd', text) for name, text in block.entries)}</dl>"
        case Table():
            return _table(block)
        case Notes():
            return _list([escaped(text) for text in block.texts])
        case Command():
            return _for_copying(block.title, shell_text.continued(block.line, width=WIDTH))
        case Code():
            return _for_copying(block.title, block.source)
        case _:
            assert_never(block)


def _list(items_html: list[str]) -> str:
    if not items_html:
        return ""
    return f"<ul>{''.join(f'<li>{item}</li>' for item in items_html)}</ul>"


def _table(table: Table) -> str:
    columns = table.filled_columns()

    def row(cell_tag: str, cells: Sequence[str]) -> str:
        tags = [tag(cell_tag, cells[index], "" if index < table.text_columns else "figure") for index in columns]
        return f"<tr>{''.join(tags)}</tr>"

    head = f"<thead>{row('th', table.heading)}</thead>" if table.heading else ""
    body = "".join(row("td", cells) for cells in table.rows)
    legend = tag("p", f"({table.legend})", "detail") if table.legend else ""
    return f'<div class="table"><table>{head}<tbody>{body}</tbody></table></div>{legend}'


def _for_copying(title: str, code: str) -> str:
    button = '<button type="button" hidden>Copy</button>'
    return f'{tag("h2", title)}<div class="code">{button}<pre>{tag("code", code)}</pre></div>'
