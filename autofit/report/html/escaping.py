"""Text as HTML. Text from a run goes through `escaped`, without exception."""

import html

from autofit.safe_text import printable


def escaped(text: object) -> str:
    return html.escape(printable(str(text)))


def tag(name: str, text: object) -> str:
    return f"<{name}>{escaped(text)}</{name}>"
