"""Users' text, made safe to show on a terminal."""

import re

# Control characters, line separators, changes of writing direction, and the stand-ins for undecodable bytes.
_UNPRINTABLE = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """The text as one line, with an escape such as `\\x1b` for each character that a terminal would act on."""
    return _UNPRINTABLE.sub(lambda found: found[0].encode("unicode_escape").decode(), text)
