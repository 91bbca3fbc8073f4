"""CSV and TSV: works out the separator and whether quotes are syntax, then splits the rows."""

import csv
import itertools
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Literal, NamedTuple, TextIO

from laminax.data.tables.formulas import unguard
from laminax.data.tables.grids import Header, Record, check_width, find_header, table_from_grid, take_sample
from laminax.data.tables.rows import (
    MAX_CELL_CHARS,
    MAX_ROW_CHARS,
    Table,
    Wanted,
    check_cell_sizes,
    error_at,
    numbered_lines,
)
from laminax.data.text_files import open_text

_SEPARATORS = ",\t;|"
_ONE_COLUMN = "\ud800"  # A separator that decoded text cannot hold.
_SEP_LINE = re.compile(r'"?sep=([^\w"\n])"?[,;\t]*\n?', re.IGNORECASE)
_ENOUGH_VOTES = 100
_QUOTING_RULE = 'A cell that starts with " must end with ", and each " inside it must be doubled.'


class Dialect(NamedTuple):
    separator: str
    quoted: bool = True
    padded: bool = False  # A space follows each separator.
    guarded: bool = False  # An apostrophe stands before what looks like a formula.


class Layout(NamedTuple):
    """The start of a file as one separator splits it."""

    separator: str
    header: Header
    sample: list[Record]

    @property
    def regularity(self) -> float:
        """The share of rows, the header included, as wide as the header; zero for a single column."""
        widths = [len(record.cells) for record in self.sample[self.header.position :]]
        return widths.count(widths[0]) / len(self.sample) if widths and widths[0] > 1 else 0.0


@contextmanager
def open_delimited(path: str, wanted: Wanted, usual_separator: str) -> Iterator[Table]:
    dialect = _find_dialect(path, find_layout(path, wanted, usual_separator), usual_separator)
    with open_text(path) as file:
        yield table_from_grid(path, _Splitter(file, path, dialect).records(), wanted)


def find_layout(path: str, wanted: Wanted, usual_separator: str) -> Layout:
    """The separator that shows the most wanted columns, and then the most regular rows."""
    with open_text(path) as file:
        declared = _SEP_LINE.fullmatch(file.readline(1000))
    layouts = []
    for separator in declared[1] if declared else dict.fromkeys(usual_separator + _SEPARATORS):
        with open_text(path) as file:
            splitter = _Splitter(file, path, Dialect(separator, padded=separator != "\t"))
            sample = take_sample(splitter.tolerant_records())
        layouts.append(Layout(separator, find_header(sample, wanted), sample))
    return max(layouts, key=lambda layout: (layout.header.n_found, layout.regularity))


def _find_dialect(path: str, layout: Layout, usual_separator: str) -> Dialect:
    if not layout.sample:
        return Dialect(usual_separator)
    header_line, names = layout.sample[layout.header.position]
    with open_text(path) as file:
        header = next(line for number, line in numbered_lines(file, path) if number == header_line)
    # With one column there is nothing to separate, and people leave their commas unquoted.
    separator = layout.separator if len(names) > 1 else _ONE_COLUMN
    if (layout.separator if len(names) > 1 else usual_separator) != "\t":
        padded = header.count(separator) == header.count(separator + " ") > 0
        return Dialect(separator, padded=padded, guarded=True)
    quoted = header.startswith('"') or _quotes_are_syntax(path, separator, header_line, len(names))
    return Dialect(separator, quoted)


def _quotes_are_syntax(path: str, separator: str, header_line: int, width: int) -> bool:
    """Spreadsheets quote TSV cells as in CSV; most scripts write them bare. The rows with quotes vote."""
    votes: Counter[str | None] = Counter()
    doubtful_line = 0
    with open_text(path) as file:
        splitter = _Splitter(file, path, Dialect(separator))
        for line, cells in splitter.attempts():
            if line >= header_line and any('"' in text for text in splitter.lines):
                vote = _vote(splitter.lines, cells, separator, width)
                votes[vote] += 1
                doubtful_line = doubtful_line or line * (vote == "either")
                if votes["quoted"] + votes["bare"] == _ENOUGH_VOTES:
                    break
    if doubtful_line and not votes["quoted"] + votes["bare"]:
        problem = "a quote opens here and closes on a later line, which may be one row or several."
        raise error_at(path, doubtful_line, f"{problem} Save the table as CSV or JSON Lines.")
    return votes["quoted"] >= votes["bare"]


def _vote(
    lines: list[str], cells: list[str] | None, separator: str, width: int
) -> Literal["quoted", "bare", "either"] | None:
    """What a row says about its file, given the `cells` that it has if quotes are syntax."""
    if cells is None or len(cells) < width:
        return "bare"
    bare_rows = [line.rstrip("\n").split(separator) for line in lines]
    if len(lines) > 1:
        return "either" if width > 1 and all(len(row) == width for row in bare_rows) else "quoted"
    if len(bare_rows[0]) != len(cells):
        return "quoted"
    for written, cell in zip(bare_rows[0], cells, strict=True):
        if '"' in cell:
            return "bare" if written == cell else "quoted"
    # A spreadsheet does not quote a cell for no reason.
    needless = any(
        raw != cell and re.fullmatch("[^,;\t]+", cell) for raw, cell in zip(bare_rows[0], cells, strict=True)
    )
    return "bare" if needless else None


class _Splitter:
    """Python's CSV reader, with each row's first line and raw `lines`, and a limit on how far it reads."""

    def __init__(self, file: TextIO, path: str, dialect: Dialect) -> None:
        self._path, self._dialect = path, dialect
        self._source = numbered_lines(file, path)
        self._first_line = self._size = 0
        self.lines: list[str] = []
        # The module's limit is process-wide, so it is only ever raised; ours is checked here.
        csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARS))

    def attempts(self) -> Iterator[tuple[int, list[str] | None]]:
        """Each row's line and cells; `None` where its quotes are wrong."""
        reader = csv.reader(
            iter(self._next_line, None),
            delimiter=self._dialect.separator,
            quoting=csv.QUOTE_MINIMAL if self._dialect.quoted else csv.QUOTE_NONE,
            skipinitialspace=self._dialect.padded,
            strict=True,
        )
        while True:
            self.lines, self._size, cells = [], 0, None
            with suppress(csv.Error):
                if (cells := next(reader, None)) is None:
                    return
            yield self._first_line, cells

    def records(self) -> Iterator[Record]:
        for line, cells in self.attempts():
            if cells is None:
                problem = "a quote does not close where it should."
                if self._size > MAX_ROW_CHARS:
                    problem = f"a quote is still open at the limit of {MAX_ROW_CHARS:,} characters for a row."
                raise error_at(self._path, line, f"{problem} {_QUOTING_RULE}")
            check_width(self._path, Record(line, cells))
            if self._size > MAX_CELL_CHARS:
                check_cell_sizes(self._path, line, cells)
            yield Record(line, list(map(unguard, cells)) if self._dialect.guarded else cells)

    def tolerant_records(self) -> Iterator[Record]:
        """The first rows as well as they can be split, since the separator may be the wrong one."""
        for line, cells in itertools.islice(self.attempts(), 10_000):
            yield Record(line, (cells or self.lines[0].split(self._dialect.separator))[:20_000])

    def _next_line(self) -> str | None:
        number, line = next(self._source, (0, None))
        if line is None:
            return None
        if number == 1 and _SEP_LINE.fullmatch(line):
            line = "\n"
        if not self.lines:
            self._first_line = number
        self.lines.append(line)
        self._size += len(line) + 8 * (len(self.lines) > 1)  # Keeps a bomb of bare line ends short too.
        if self._size > MAX_ROW_CHARS:
            raise csv.Error
        return line
