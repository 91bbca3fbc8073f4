"""Tells a file's format and opens it as a table."""

import itertools
import logging
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, closing, contextmanager
from pathlib import PurePath
from typing import Literal

from laminax.arguments import PathLike
from laminax.data.input_files import open_bytes
from laminax.data.tables.conll import looks_like_conll, read_conll
from laminax.data.tables.delimited import find_layout, open_delimited
from laminax.data.tables.json_lines import open_json_lines
from laminax.data.tables.rows import Row, Table, Wanted, check_cell_sizes, numbered_lines, unused_name
from laminax.data.tables.workbooks import open_workbook
from laminax.data.text_files import open_text
from laminax.errors import DataError

Format = Literal["csv", "tsv", "jsonl", "xlsx", "conll", "text"]

_FORMATS: dict[str, Format] = {
    ".csv": "csv",
    **dict.fromkeys([".tsv", ".tab"], "tsv"),
    **dict.fromkeys([".jsonl", ".ndjson", ".json"], "jsonl"),
    **dict.fromkeys([".conll", ".conllu", ".iob", ".iob2", ".bio"], "conll"),
}


def extension(path: str) -> str:
    """The extension in lower case, under any `.gz`."""
    return PurePath(path.lower().removesuffix(".gz")).suffix


def table_format(path: PathLike) -> Format:
    """The format by the file's content where that is plain, and otherwise by its extension."""
    name = os.path.expanduser(path)
    if os.path.exists(name) and not (os.path.isfile(name) or os.path.isdir(name)):
        raise DataError(
            f"{name} is a pipe or a device, and a table is read more than once. Save it to a file."
        )
    with open_bytes(name) as chunks:
        if next(chunks, b"").startswith(b"PK\x03\x04"):
            return "xlsx"
    by_name = _FORMATS.get(extension(name), "text")
    if by_name in ("jsonl", "conll"):
        return by_name
    with open_text(name) as file:
        start = file.read(1000)
    if len(start) < 1000 and not start.strip():
        raise DataError(f"{name} is empty.")
    if start.lstrip().startswith('{"'):
        return "jsonl"
    return "conll" if by_name != "csv" and looks_like_conll(name) else by_name


def open_table(
    path: PathLike, wanted: Sequence[str] | Mapping[str, str] = ()
) -> AbstractContextManager[Table]:
    r"""Opens CSV, TSV, JSON Lines, xlsx, CoNLL or plain text, gzipped or not, to stream its rows.

    The `wanted` columns must exist, and they show where the header is. A command gives them by the flag
    that chose each, `{"--text": "review"}`, for its messages. Plain text has one column, a text for each
    line, which takes the wanted name. CoNLL has that column too, with each sentence's words joined by
    spaces, then "words" and, if it has any, "tags".

    >>> import pathlib, tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     path = pathlib.Path(folder, "reviews.csv")
    ...     _ = path.write_text("Reviews of May\n\nID;Text\n007;Good, really\n")
    ...     with open_table(path, ["text"]) as table:
    ...         [(row.line, row.text("text"), row.cells) for row in table]
    [(4, 'Good, really', {'ID': '007', 'Text': 'Good, really'})]
    """
    name = os.path.expanduser(path)
    if not isinstance(wanted, Mapping):
        wanted = {column: column for column in ([wanted] if isinstance(wanted, str) else wanted)}
    match table_format(name):
        case "xlsx":
            return open_workbook(name, wanted)
        case "jsonl":
            return open_json_lines(name, wanted)
        case "conll":
            return _open_sentences(name, _only_column(name, wanted, "CoNLL"))
        case "csv":
            return open_delimited(name, wanted, ",")
        case "text" if not _has_header(name, wanted):
            return _open_lines(name, _only_column(name, wanted, "plain text with no header"))
        case _:
            return open_delimited(name, wanted, "\t")


def _has_header(path: str, wanted: Wanted) -> bool:
    """Whether a `.txt` is a table, as spreadsheets save them. Prose has commas, but not a tab a line."""
    layout = find_layout(path, wanted, "\t")
    if layout.header.n_found and (layout.header.position == 0 or layout.regularity > 0.5):
        return True
    return layout.separator == "\t" and layout.regularity > 0.9 and len(layout.sample) > 1


def _only_column(path: str, wanted: Wanted, kind: str) -> str:
    if len(wanted) > 1:
        columns = " and ".join(f'"{name}"' + f" ({flag})" * (flag != name) for flag, name in wanted.items())
        raise DataError(
            f"{path} is {kind}, so it does not have the columns {columns}. Give a table that does."
        )
    return next(iter(wanted.values()), "text")


@contextmanager
def _open_lines(path: str, column: str) -> Iterator[Table]:
    def rows(lines: Iterator[tuple[int, str]]) -> Iterator[Row]:
        for number, line in lines:
            if line.strip():
                check_cell_sizes(path, number, [text := line.removesuffix("\n")])
                yield Row(path, number, {column: text})

    with open_text(path) as file:
        yield Table(path, (column,), _noting_gaps(rows(numbered_lines(file, path))))


def _noting_gaps(rows: Iterator[Row]) -> Iterator[Row]:
    """Results with no key, such as vectors, are matched to lines by number, so a skipped one must be told."""
    is_told = False
    for count, row in enumerate(rows, start=1):
        if row.line != count and not is_told:
            message = "%s: empty lines are skipped, the first at line %d, so rows and lines differ in number."
            logging.getLogger("laminax").warning(message, row.path, count)
            is_told = True
        yield row


@contextmanager
def _open_sentences(path: str, column: str) -> Iterator[Table]:
    with closing(read_conll(path)) as sentences:
        first = next(sentences)
        columns = (
            column,
            *(unused_name(name, [column]) for name in ["words", "tags"][: 1 + bool(first.tags)]),
        )

        def rows() -> Iterator[Row]:
            for sentence in itertools.chain([first], sentences):
                cells = [" ".join(sentence.words), list(sentence.words), list(sentence.tags or ())]
                yield Row(path, sentence.lines[0], dict(zip(columns, cells, strict=False)))

        yield Table(path, columns, rows())
