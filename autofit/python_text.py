"""Writing Python for a user to run. A value is written as a literal, and text as a comment that it cannot leave."""

import os
import textwrap
from typing import NamedTuple

from autofit.safe_text import printable

_COMMENT_WIDTH = 80


class Expression(str):
    """Source that autofit wrote, which goes into a call as it is. Any other string is quoted."""


class Keyword(NamedTuple):
    name: str
    value: object
    remark: str = ""


def literal(value: object) -> str:
    """Return the source of a plain value, such as JSON holds, or of a path as a string."""
    if isinstance(value, Expression):
        return value
    if isinstance(value, os.PathLike):
        return repr(os.fspath(value))
    return repr(value)


def keyword(name: str, value: object) -> str:
    return f"{name}={literal(value)}"


def call(function: str, /, *arguments: object, **keywords: object) -> Expression:
    """Return a call on one line."""
    parts = [literal(argument) for argument in arguments]
    parts += [keyword(name, value) for name, value in keywords.items()]
    return Expression(f"{function}({', '.join(parts)})")


def long_call(function: str, keywords: list[Keyword]) -> str:
    """Return a call with each keyword on a line of its own, and its remark beside it."""
    lines = [f"{function}("]
    for name, value, remark in keywords:
        line = f"    {keyword(name, value)},"
        if remark:
            line += f"  {comment(remark)}"
        lines.append(line)
    lines.append(")")
    return "\n".join(lines)


def comment(text: str) -> str:
    """Return a comment of one line, however long, so that a command in it can be copied."""
    return "# " + printable(text).replace("\n", "?")


def wrapped_comment(text: str) -> str:
    lines = textwrap.wrap(text, _COMMENT_WIDTH - len("# "), break_on_hyphens=False, break_long_words=False)
    return "\n".join(map(comment, lines))
