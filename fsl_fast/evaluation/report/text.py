"""Names of classes and files, as a page or a `repr` shows them."""

import re

# Controls, the marks that reverse the direction of the text after them, and a file name's bytes that are no UTF-8.
INVISIBLE = re.compile("[\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def visible(text: str) -> str:
    """Return the text with an escape, such as `\\n`, for each character that would not be shown as itself."""
    return INVISIBLE.sub(lambda match: ascii(match[0])[1:-1], text)


def shortened(text: str, length: int) -> str:
    """Return the visible text in at most that many characters. Its middle goes, since names often differ at the end."""
    text = visible(text)
    if len(text) <= length:
        return text
    start = (length - 1) // 2
    return f"{text[:start]}…{text[start + 1 - length :]}"


def counted(count: int, noun: str, plural: str | None = None) -> str:
    """Return a phrase such as "1 photo" or "1,200 photos". `plural` is for a noun that does not just add an s."""
    if count == 1:
        return f"1 {noun}"
    return f"{count:,} {plural or noun + 's'}"
