"""JSON Lines: one object a line, whose values keep their types."""

import json
from collections import Counter
from collections.abc import Iterator
from typing import Any

from laminax.data.tables.rows import (
    MAX_COLUMNS,
    MAX_ROW_CHARS,
    Row,
    Table,
    TextFile,
    Wanted,
    cell_text,
    check_columns,
    check_row_size,
    error_at,
    shown,
)
from laminax.errors import DataError

_MAX_DEPTH = 100
_RULE = "JSON Lines has one whole {...} object on each line."


def read_json_lines(file: TextFile, wanted: Wanted) -> Table:
    # The keys take a pass of their own, since one may first appear on the last line.
    keys: dict[str, None] = {}
    size = 0
    for row in _rows(file):
        size += sum(len(key) for key in row.cells if key not in keys)
        keys.update(dict.fromkeys(row.cells))
        if len(keys) > MAX_COLUMNS or size > MAX_ROW_CHARS:
            problem = f"the keys so far are over the limit of {MAX_COLUMNS:,} columns, or of a row's size."
            raise error_at(file.path, row.line, problem)
    if not keys:
        raise DataError(f"{file.path} is empty.")
    check_columns(file.path, list(keys), wanted)
    return Table(file.path, tuple(keys), _rows(file))


def _rows(file: TextFile) -> Iterator[Row]:
    path, decode = file.path, json.JSONDecoder(object_pairs_hook=_without_repeats).decode
    for number, line in file.lines():
        if not (line := line.lstrip("\ufeff").strip()):
            continue
        if not line.startswith("{"):
            kind = "a JSON array" if line.startswith("[") else "not a JSON object"
            raise error_at(path, number, f"{shown(line)} is {kind}. {_RULE}")
        try:
            cells = decode(line)
            if line.count("[") + line.count("{") > _MAX_DEPTH:
                _check_depth(cells)
        except json.JSONDecodeError as error:
            problem = f"not JSON at character {error.colno} ({error.msg})."
            raise error_at(path, number, f"{problem} {_RULE}") from None
        except RecursionError:
            raise error_at(path, number, f"values are nested more than {_MAX_DEPTH} deep.") from None
        except ValueError as error:
            raise error_at(path, number, f"{error}.") from None
        if len(line) > MAX_COLUMNS:
            check_row_size(path, number, list(map(cell_text, cells.values())))
        yield Row(path, number, cells)


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(cells := dict(pairs)) < len(pairs):
        [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f'the key "{shown(key)}" appears twice')
    return cells


def _check_depth(value: Any, depth: int = 0) -> None:
    """What Python can only just read, it may fail to write back."""
    if depth > _MAX_DEPTH:
        raise RecursionError
    for child in value.values() if isinstance(value, dict) else value:
        if isinstance(child, list | dict):
            _check_depth(child, depth + 1)
