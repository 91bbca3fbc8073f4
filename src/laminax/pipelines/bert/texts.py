"""The texts in a table's rows, as BERT's tokens, with a count of those that were cut or empty."""

import dataclasses
import logging
from collections.abc import Iterable, Iterator, Sequence

from laminax.data.tables import Row
from laminax.errors import ConfigError
from laminax.models import BERTTokenizer, Encoding

logger = logging.getLogger("laminax")

_WINDOW_ROWS, _WINDOW_CHARS = 2048, 2_000_000


@dataclasses.dataclass(frozen=True)
class Columns:
    text: str = "text"
    text_pair: str | None = None
    label: str | None = None

    @property
    def wanted(self) -> dict[str, str]:
        """The columns by the flags that choose them, as `open_table` takes them."""
        named = {"--text": self.text, "--text-pair": self.text_pair, "--label": self.label}
        return {flag: column for flag, column in named.items() if column is not None}

    def texts(self, row: Row) -> tuple[str, ...]:
        return tuple(row.text(column) for column in (self.text, self.text_pair) if column is not None)


def require_pairs(columns: Columns, n_types: int, task: str) -> None:
    if columns.text_pair is not None and (task == "tagging" or n_types < 2):
        reason = "Tagging reads one text" if task == "tagging" else "This model has one token type"
        raise ConfigError(f"{reason}, so it cannot use --text-pair.")


def windows(rows: Iterable[Row]) -> Iterator[list[Row]]:
    """Runs of rows, each small enough to hold."""
    window, size = [], 0
    for row in rows:
        window.append(row)
        size += sum(len(str(cell)) + 1 for cell in row.cells.values())
        if len(window) == _WINDOW_ROWS or size > _WINDOW_CHARS:
            yield window
            window, size = [], 0
    if window:
        yield window


class RowEncoder:
    """Tokenizes rows, and keeps count for `report`."""

    def __init__(self, tokenizer: BERTTokenizer, columns: Columns, align: bool = False) -> None:
        self._tokenizer, self._columns, self._align = tokenizer, columns, align
        self._n_rows, self._oddities = 0, dict[str, tuple[Row, int]]()

    def __call__(self, rows: Sequence[Row]) -> list[Encoding]:
        texts = [self._columns.texts(row) for row in rows]
        firsts, *pairs = zip(*texts, strict=True)
        encodings = self._tokenizer.encode_each(firsts, pairs[0] if pairs else None, align=self._align)
        self._n_rows += len(rows)
        for row, parts, encoding in zip(rows, texts, encodings, strict=True):
            if encoding.is_truncated:
                self._note(row, f"cut to {self._tokenizer.max_length} tokens")
            if not all(part.strip() for part in parts):
                self._note(row, "empty, and read as they are")
        return encodings

    def _note(self, row: Row, oddity: str) -> None:
        first, count = self._oddities.get(oddity, (row, 0))
        self._oddities[oddity] = first, count + 1

    def report(self) -> None:
        for oddity, (first, count) in self._oddities.items():
            share = f"{count:,} of {self._n_rows:,}"
            logger.warning(
                "%s: %s texts were %s; the first is on line %d.", first.path, share, oddity, first.line
            )
