"""Text that came from outside, made fit to save and to print."""

import re

HIDDEN = "***"
UNICODE_LINE_BREAKS = "\x85\u2028\u2029"

# Control characters but the newline, marks that break or reorder text, and halves of a pair that no encoding can write.
_UNPRINTABLE = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
# What follows a scheme. A URL that has been through `Path` has one slash left.
_AFTER_A_SCHEME = re.compile(r"(://|(?<=http):/|(?<=https):/)(\S+)", re.IGNORECASE)
# A password may hold a bare `/`, `?` or `@`, as the keys of S3 do. A colon before a port starts none.
_USER_AND_PASSWORD = re.compile(r"[^/?#:@\[]*:(?!\d+(?:[/?#]|$))[^@]*@(?:[^/?#]*@)?|[^/?#]*@")
_QUERY_OR_FRAGMENT = re.compile(r"([?#]).+")
_PUNCTUATION = ".,;:)]}>'\"`"


def without_secrets(text: str) -> str:
    """Return the text with the user, the password, the query and the fragment of each URL in it hidden.

    The whole query goes, because a token or a signature can have any name.
    """
    if ":/" not in text:
        return text
    return _AFTER_A_SCHEME.sub(lambda match: match[1] + _hide_in_url(match[2]), text)


def _hide_in_url(after_scheme: str) -> str:
    url = after_scheme.rstrip(_PUNCTUATION)
    addresses = []
    for address in url.split("://"):  # URLs can be chained, as in zip://train.jsonl::https://host/set.zip.
        if login := _USER_AND_PASSWORD.match(address):
            address = f"{HIDDEN}@{address[login.end() :]}"
        addresses.append(address)
    hidden = _QUERY_OR_FRAGMENT.sub(rf"\1{HIDDEN}", "://".join(addresses))
    return hidden + after_scheme[len(url) :]


def printable(text: str, but: str = "") -> str:
    """Return the text with its control characters spelled out, so that no terminal obeys them.

    Newlines stay, and so do the characters in `but`.
    """
    return _UNPRINTABLE.sub(lambda match: match[0] if match[0] in but else ascii(match[0])[1:-1], text)


def one_line(text: str) -> str:
    """Return the text as one printable line."""
    return printable(" ".join(text.split()))
