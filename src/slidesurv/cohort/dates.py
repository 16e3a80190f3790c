"""Columns of dates to day numbers, without guessing whether the day or the month is first."""

import datetime
import re
from collections.abc import Collection, Sequence

import pandas as pd

from slidesurv.cohort.cells import is_number
from slidesurv.cohort.tables import Table

_MONTHS = "january february march april may june july august september october november december"
_CLOCK = re.compile(r"[T ,]+\d{1,2}:\d{2}(:\d{2}([.,]\d+)?)? ?([ap]m)? ?(z|utc|[+-][\d:]+)?$", re.I)
_EXCEL_DAY_ZERO = datetime.date(1899, 12, 30).toordinal()
#: Dates outside these years, such as 1900-01-01 and 9999-12-31, stand for something else.
_YEARS = range(1920, 2100)


def read_dates(
    table: Table, columns: Sequence[str], order: str | None, rows: Collection[int]
) -> list[pd.Series]:
    """Each column's day numbers in ``rows``, NaN where missing. One order holds for them all."""
    texts = [table.present(column) for column in columns]
    distinct = set().union(*texts)  # Other rows, too, can tell the order.
    texts = [column[column.index.isin(rows)] for column in texts]
    readings = {
        name: {text: _day(text, name) for text in distinct}
        for name in ([order] if order else ["dmy", "mdy", "ymd"])
    }
    gaps = {name: sum(day is None for day in days.values()) for name, days in readings.items()}
    days, *rivals = (readings[name] for name in readings if gaps[name] == min(gaps.values()))
    for column in texts:
        if len(wrong := column[column.map(days).isna()]):
            raise table.fault(
                wrong,
                "holds what is not a whole date, in the same order as the others",
                "Write dates as 2024-01-31, and leave unknown ones empty.",
            )
        _refuse_half_converted(table, column, days)
    for column in texts:
        unclear = [any(rival[text] != days[text] for rival in rivals) for text in column]
        if any(unclear):
            raise table.fault(
                column.loc[unclear].head(2),
                "has dates that can be read in more than one order",
                "Add --date-order dmy if the day comes first, or --date-order mdy if the month "
                "does; or write dates as 2024-01-31.",
            )
    return [column.map(days).astype(float).reindex(list(rows)) for column in texts]


def is_date(text: str) -> bool:
    """Whether a text can only be a date, in one order or another."""
    return not is_number(text) and any(_day(text, order) for order in ("dmy", "mdy"))


def _day(text: str, order: str) -> int | None:
    text = _CLOCK.sub("", text).casefold()
    if re.fullmatch(r"\d{5}([.,]\d+)?", text):  # A spreadsheet's date that lost its format.
        date = datetime.date.fromordinal(_EXCEL_DAY_ZERO + int(text[:5]))
        return date.toordinal() if date.year in _YEARS else None
    text = re.sub(r"^(\d{4})(\d\d)(\d\d)$", r"\1-\2-\3", re.sub(r"(?<=\d)(st|nd|rd|th)", "", text))
    parts = re.findall(r"[0-9]{1,4}|[a-z]+", text)
    if len(parts) != 3 or re.search(r"[^\w\s,./-]", text):
        return None
    named = [i for i, part in enumerate(parts) if part.isalpha()]
    if named:
        month = [n for n, name in enumerate(_MONTHS.split(), 1) if name.startswith(parts[named[0]])]
        if len(named) > 1 or len(month) != 1 or named[0] == 2:
            return None
        parts[named[0]] = str(month[0])
    if len(parts[0]) == 4:
        order = "ymd"
    elif named:
        order = "dmy" if named[0] else "mdy"
    year, month_, day = (parts[order.index(letter)] for letter in "ymd")
    if len(year) not in (2, 4):
        return None
    # As in spreadsheets. A wrong century gives a negative time, which is listed.
    full_year = int(year) + (0 if len(year) == 4 else 2000 if int(year) < 69 else 1900)
    if order == "ymd" and len(year) == 2 and full_year > datetime.date.today().year:
        return None
    try:
        date = datetime.date(full_year, int(month_), int(day))
    except ValueError:
        return None
    return date.toordinal() if date.year in _YEARS else None


def _refuse_half_converted(table: Table, texts: pd.Series, days: dict[str, int | None]) -> None:
    """Given dates in another country's order, Excel swaps those it can and leaves the rest."""
    left = texts[[bool(re.match(r"\d\d?[./-]\d\d?[./-]", text)) for text in texts]]
    if left.empty or len(left) == len(texts):
        return
    unswappable = [datetime.date.fromordinal(days[text] or 1).day > 12 for text in texts]
    if unswappable == list(texts.index.isin(left.index)):
        raise table.fault(
            left.head(2),
            "mixes real dates with dates left as text, as when a spreadsheet has swapped the "
            "day and month of the others",
            "Import the original file again with the right date order.",
        )
