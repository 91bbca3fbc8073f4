"""Keeps a CSV cell from running as a formula in a spreadsheet, in a way that can be undone."""

import re

# Apostrophes that were there already get one more, or reading back could not tell theirs from ours.
_FORMULA = re.compile(r"'*(?:[\t\r]|\s*[=+@-])")
_NEGATIVE_NUMBER = re.compile(r"-(?:[0-9]+(?:[.,][0-9]*)?|\.[0-9]+)(?:[eE][+-]?[0-9]+)?")


def guard(cell: str) -> str:
    return "'" + cell if _needs_guard(cell) else cell


def unguard(cell: str) -> str:
    return cell[1:] if cell.startswith("'") and _needs_guard(cell[1:]) else cell


def _needs_guard(cell: str) -> bool:
    return bool(_FORMULA.match(cell)) and not _NEGATIVE_NUMBER.fullmatch(cell)
