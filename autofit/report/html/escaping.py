"""Text as HTML. Text from a run goes through `escaped`, without exception."""

import html

from autofit.safe_text import printable


def escaped(text: object) -> str:
    return html.escape(printable(str(text)))


def tag(name: str, text: object, css_class: str = "") -> str:
    """Return an element that holds the text, escaped."""
    attributes = f' class="{css_class}"' if css_class else ""
    return f"<{name}{attributes}>{escaped(text)}</{name}>"


def tag_if_any(name: str, text: str, css_class: str = "") -> str:
    return tag(name, text, css_class) if text else ""
