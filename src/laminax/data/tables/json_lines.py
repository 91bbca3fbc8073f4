"""JSON Lines: one object a line, whose values keep their types."""

import json
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TextIO

from laminax.data.tables.rows import (
    MAX_COLUMNS,
    MAX_ROW_CHARS,
    Row,
    Table,
    Wanted,
    cell_text,
    check_cell_sizes,
    check_columns,
    error_at,
    numbered_lines,
    shown,
)
from laminax.data.text_files import open_text
from laminax.errors import DataError

_MAX_DEPTH = 100
_RULE = "JSON Lines has one whole {...} object on each line."


@contextmanager
def open_json_lines(path: str, wanted: Wanted) -> Iterator[Table]:
    columns = _all_keys(path)
    check_columns(path, columns, wanted)
    with open_text(path) as file:
        yield Table(path, columns, _rows(file, path))


def _all_keys(path: str) -> tuple[str, ...]:
    """A pass of its own, since a key may first appear on the last line and output needs a column for it."""
    keys: dict[str, None] = {}
    size = 0
    with open_text(path) as file:
        for row in _rows(file, path):
            size += sum(len(key) for key in row.cells if key not in keys)
            keys.update(dict.fromkeys(row.cells))
            if len(keys) > MAX_COLUMNS or size > MAX_ROW_CHARS:
                problem = (
                    f"the keys so far are over the limit of {MAX_COLUMNS:,} columns, or of a row's size."
                )
                raise error_at(path, row.line, problem)
    if not keys:
        raise DataError(f"{path} is empty.")
    return tuple(keys)


def _rows(file: TextIO, path: str) -> Iterator[Row]:
    decode = json.JSONDecoder(object_pairs_hook=_without_repeats).decode
    for number, line in numbered_lines(file, path):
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
            raise error_at(
                path, number, f"not JSON at character {error.colno} ({error.msg}). {_RULE}"
            ) from None
        except RecursionError:
            raise error_at(path, number, f"values are nested more than {_MAX_DEPTH} deep.") from None
        except ValueError as error:
            raise error_at(path, number, f"{error}.") from None
        check_cell_sizes(
            path, number, (cell_text(v) if isinstance(v, list | dict) else v for v in cells.values())
        )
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
