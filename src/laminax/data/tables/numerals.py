"""Reads a column of numbers as people write them, with a decimal point or a decimal comma."""

import math
import re
import unicodedata
from collections.abc import Sequence

from laminax.data.tables.rows import Row, error_at, shown


def _pattern(decimal: str, grouping: str) -> re.Pattern[str]:
    whole = rf"(?:[0-9]+|[1-9][0-9]{{0,2}}(?:[{grouping} '][0-9]{{3}})+)"
    return re.compile(rf"[+-]?(?:{whole}(?:[{decimal}][0-9]*)?|[{decimal}][0-9]+)(?:[eE][+-]?[0-9]+)?")


_PATTERNS = {".": _pattern(".", ","), ",": _pattern(",", ".")}


def readings(text: str) -> dict[str, float]:
    """The finite number that `text` is under each decimal mark. "1,234" has two readings, "n/a" none."""
    if not text.isascii():
        # Full-width digits and no-break spaces become plain, but 10² must not become 102.
        plain = (unicodedata.normalize("NFKC", c) if c.isspace() or c >= "\uff00" else c for c in text)
        text = "".join(plain).replace("\u2212", "-")
    numbers = {
        mark: float(re.sub(f"[^0-9eE+{mark}-]", "", text).replace(",", "."))
        for mark, pattern in _PATTERNS.items()
        if pattern.fullmatch(text)
    }
    return {mark: number for mark, number in numbers.items() if math.isfinite(number)}


def read_numbers(rows: Sequence[Row], column: str, advice: str) -> list[float]:
    """The column's numbers. Cells that allow only one decimal mark settle it for the others."""
    options = [_cell_readings(row, column, advice) for row in rows]
    marks = {mark for found in options if len(found) == 1 for mark in found}
    numbers = []
    for row, found in zip(rows, options, strict=True):
        if len(set(found.values())) == 1:
            numbers.append(next(iter(found.values())))
        elif len(marks) == 1:
            numbers.append(found[next(iter(marks))])
        elif not marks and "." in row.text(column):
            numbers.append(found["."])  # Scores such as 3.800 are common, and nothing here says otherwise.
        else:
            problem = f'"{shown(row.text(column).strip())}" could be {found[","]:g} or {found["."]:g}.'
            raise error_at(row.path, row.line, f"{problem} Use decimal points, and do not group thousands.")
    return numbers


def _cell_readings(row: Row, column: str, advice: str) -> dict[str, float]:
    text = row.text(column).strip()
    if not (found := readings(text)):
        raise error_at(row.path, row.line, f'"{column}" is "{shown(text)}", not a number. {advice}')
    # What is stored as a number has no mark to doubt, and says nothing about the cells that are text.
    return found if isinstance(row.value(column), str) else dict.fromkeys(_PATTERNS, found["."])
