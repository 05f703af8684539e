"""Writing commands for a user to paste into a shell, and reading saved ones."""

import re
import shlex
from collections.abc import Mapping

from autofit.safe_text import without_secrets
from autofit.values import format_setting

_CONTINUATION = " \\"


def command(*words: object) -> str:
    """Return a command line in which each word is quoted as it needs, and no URL shows a secret."""
    return shlex.join(without_secrets(str(word)) for word in words)


def search_command(settings: Mapping[str, object]) -> str:
    return command("autofit", "search", *(format_setting(key, value) for key, value in settings.items()))


def is_search_command(line: str) -> bool:
    """Return whether the line is `autofit search` with nothing but settings."""
    try:
        words = shlex.split(line)
    except ValueError:
        return False
    return words[:2] == ["autofit", "search"] and all(re.match(r"[a-z][a-z0-9_]*=", word) for word in words[2:])


def without_setting(line: str, key: str) -> str:
    return command(*(word for word in shlex.split(line) if not word.startswith(f"{key}=")))


def continued(line: str, *, width: int, indent: str = "") -> str:
    """Break a command between its words with backslashes, so that it still runs when pasted."""
    try:
        words = shlex.split(line)
    except ValueError:
        words = [line]
    lines: list[str] = []
    for word in map(shlex.quote, words):
        if not lines:
            lines.append(indent + word)
        elif len(f"{lines[-1]} {word}{_CONTINUATION}") > width:
            lines.append(f"{indent}  {word}")
        else:
            lines[-1] += f" {word}"
    return f"{_CONTINUATION}\n".join(lines)
