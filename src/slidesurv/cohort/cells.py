"""What a cell says: its text, whether it is missing, and the number that it spells."""

import datetime
import re
from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd

from slidesurv.files import unquote_formula

_PADDING = " \t\r\n\v\f\xa0\u2007\u202f\u3000\u200b\u200e\u200f\ufeff"
_MISSING = re.compile(
    r"|[-–—.?]+|n[./]?a\.?|nan|nat|null|<na>|\\n|missing|unk|unknown"
    r"|not[ _](available|applicable|reported|known|recorded|evaluated|allowed to collect)"
    r"|\[(not [a-z ]+|unknown|discrepancy|pending)\]"
    r"|#(n/a|nv|value!|ref!|div/0!|num!|name\?|null!)",
    re.IGNORECASE,
)


def _number_pattern(decimal: str, grouping: str) -> re.Pattern[str]:
    whole = rf"(\d+|[1-9]\d{{0,2}}([{grouping} '’\xa0\u202f\u2009]\d{{3}})+)"
    return re.compile(rf"[-+−]?({whole}([{decimal}]\d*)?|[{decimal}]\d+)([eE][-+]?\d+)?", re.ASCII)


#: The pattern of a number, for each decimal mark.
NUMBER = {".": _number_pattern(".", ","), ",": _number_pattern(",", ".")}


def as_text(cell: Any) -> str:
    """A cell as a spreadsheet shows it: the number 7.0 is "7", while the text "7.0" is kept."""
    if isinstance(cell, bytes):
        cell = cell.decode(errors="replace")
    if isinstance(cell, str):
        return unquote_formula(cell.strip(_PADDING)).strip(_PADDING)
    if pd.isna(cell) is True:
        return ""
    if isinstance(cell, float | np.floating):
        return np.format_float_positional(cell, trim="-")
    if isinstance(cell, datetime.date):
        return cell.isoformat().removesuffix("T00:00:00")
    if isinstance(cell, datetime.timedelta):
        return f"{cell / datetime.timedelta(days=1):g} days"
    return str(cell)


def is_missing(text: str) -> bool:
    return _MISSING.fullmatch(text) is not None


def is_number(text: str) -> bool:
    return any(pattern.fullmatch(text) for pattern in NUMBER.values())


def to_number(text: str, decimal: str) -> float:
    """The value of a text that matches ``NUMBER[decimal]``."""
    digits = re.sub(rf"[^\deE+\-{decimal}]", "", text.replace("−", "-"))
    return float(digits.replace(",", "."))


def decimal_mark(numbers: Iterable[str], delimiter: str | None) -> str | None:
    """The decimal mark of a column of numbers, or None where it could be either.

    Only the likes of 1,234 and 1.234 fit both marks. Any other number with a mark settles them,
    and so does the file's delimiter unless the rest of the column speaks against it.
    """
    texts = set(numbers)
    marked = {text for text in texts if "." in text or "," in text}
    fitting = [mark for mark in NUMBER if all(NUMBER[mark].fullmatch(text) for text in marked)]
    if not marked or len(fitting) < 2:
        return fitting[0] if fitting else None
    marks = {mark for mark in NUMBER for text in marked if mark in text}
    largest_plain = max((abs(to_number(text, ".")) for text in texts - marked), default=0.0)
    if marks == {"."}:
        could_group = largest_plain >= (1 if delimiter == ";" else 100) and largest_plain < 1000
        return None if could_group else "."
    if marks == {","} and delimiter == "," and 100 <= largest_plain < 1000:
        return "."
    if marks == {","} and delimiter == ";" and not 100 <= largest_plain < 1000:
        return ","
    return None
