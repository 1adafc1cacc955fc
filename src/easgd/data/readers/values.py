"""Telling a column of texts from one of dates, amounts, ids or codes."""

import re
from collections.abc import Sequence
from statistics import mean

# Such as 2024-03-13T09:00Z, a@b.org, a link, USD, or a cell that is one short word in capitals.
_CODE = re.compile(r"[!-~]*(?:\d|@|://)[!-~]*|\b[A-Z]{1,3}\b|^[A-Z_-]{1,12}$")
_WORD = re.compile(r"[^\W\d_]+")
MAX_FORMAT_WORDS = 30  # enough for the months, the weekdays and a few units


def are_values(cells: Sequence[str]) -> bool:
    """Most have no word at all, or they are numbers among the same few words, as dates are in any language."""
    starts = [cell[:100] for cell in cells]
    words = [_WORD.findall(_CODE.sub(" ", start)) for start in starts]
    if mean(map(bool, words)) < 0.5:
        return True
    digits = [sum(map(str.isdigit, start)) for start in starts]
    is_numeric = mean(map(bool, digits)) > 0.8 and 5 * sum(digits) > sum(map(str.isalpha, "".join(starts)))
    return is_numeric and len({word.lower() for some in words for word in some}) <= MAX_FORMAT_WORDS


def are_categories(cells: Sequence[str]) -> bool:
    """A few short ones that come again and again, such as a status."""
    distinct = set(cells)
    return len(distinct) <= min(50, len(cells) / 4) and all(len(c) <= 24 and c.count(" ") <= 2 for c in distinct)
