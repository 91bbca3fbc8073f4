"""A table's rows as texts with labels, and as tokens."""

import collections
import dataclasses
import hashlib
import json
import logging
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Self

import numpy as np

from laminax.data.tables import Row, open_table
from laminax.data.tables.frames import Source
from laminax.data.tables.labels import read_labels
from laminax.data.tables.reading import table_format
from laminax.data.tables.rows import cell_text, column_key, listed
from laminax.data.tables.summaries import refuse_summaries
from laminax.errors import ConfigError, DataError
from laminax.models import BERTTokenizer, Encoding

logger = logging.getLogger("laminax")

_CHUNK_ROWS, _CHUNK_CHARS = 2048, 2_000_000


@dataclasses.dataclass(frozen=True)
class Columns:
    """How a file is read."""

    text: str = "text"
    text_pair: str | None = None
    label: str | None = None
    encoding: str | None = None

    @property
    def wanted(self) -> dict[str, str]:
        """The columns by the flags that choose them, as `open_table` takes them."""
        named = {"--text": self.text, "--text-pair": self.text_pair, "--label": self.label}
        return {flag: column for flag, column in named.items() if column is not None}

    def texts(self, row: Row) -> tuple[str, ...]:
        return tuple(row.text(column) for column in (self.text, self.text_pair) if column is not None)


def in_chunks(rows: Iterable[Row]) -> Iterator[list[Row]]:
    """Runs of rows, each small enough to hold."""
    chunk, size = [], 0
    for row in rows:
        chunk.append(row)
        size += sum(len(str(cell)) + 1 for cell in row.cells.values())
        if len(chunk) == _CHUNK_ROWS or size > _CHUNK_CHARS:
            yield chunk
            chunk, size = [], 0
    if chunk:
        yield chunk


def with_max_length(tokenizer: BERTTokenizer, max_length: int | None, n_positions: int) -> BERTTokenizer:
    """The limit goes into the tokenizer's file, where `predict` and an exported model find it."""
    if max_length is None:
        return tokenizer
    if max_length > n_positions:
        raise ConfigError(f"max_length is {max_length}, but the model has {n_positions} positions.")
    definition = json.loads(tokenizer.definition)
    definition["truncation"]["max_length"] = max_length
    return type(tokenizer)(json.dumps(definition))


class RowEncoder:
    """Tokenizes rows, and keeps count for `report`."""

    def __init__(self, tokenizer: BERTTokenizer, columns: Columns, align: bool = False) -> None:
        self._tokenizer, self._columns, self._align = tokenizer, columns, align
        self._n_rows, self._notes = 0, dict[str, tuple[Row, int]]()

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

    def _note(self, row: Row, note: str) -> None:
        first, count = self._notes.get(note, (row, 0))
        self._notes[note] = first, count + 1

    def report(self) -> None:
        for note, (first, count) in self._notes.items():
            share = f"{count:,} of {self._n_rows:,}"
            logger.warning(
                "%s: %s texts were %s; the first is on line %d.", first.path, share, note, first.line
            )


@dataclasses.dataclass(frozen=True)
class LabelledRows:
    """Rows with a task's targets, such as an index into `labels`, or a number."""

    task: str
    labels: tuple[Any, ...]  # As the file has them: JSON's numbers and booleans stay so.
    columns: Columns
    rows: Sequence[Row]
    targets: Sequence[Any]

    @property
    def names(self) -> list[str]:
        return [cell_text(label) for label in self.labels]

    def split(self, share: float, seed: int) -> tuple[Self, Self]:
        """The rows to train on, and about `share` of each class to evaluate on.

        Copies of a text stay on one side, and every class keeps a text in training. The choice follows from
        the texts, not from their order.
        """
        keys = [hashlib.sha256(repr((seed, self.columns.texts(row))).encode()).digest() for row in self.rows]
        classes = self.targets if all(type(it) is int for it in self.targets) else [0] * len(keys)
        groups = collections.defaultdict(list)
        for key, target in dict(sorted(zip(keys, classes, strict=True))).items():
            groups[target].append(key)
        held = {
            key
            for group in groups.values()
            for key in group[: min(round(share * len(group)), len(group) - 1)]
        }
        if not held:
            largest = max(groups.values(), key=len)
            if len(largest) < 2:
                raise DataError(
                    f"{self.rows[0].path} has too few different texts to hold any out. Give --eval."
                )
            held = {largest[0]}
        is_held = np.array([key in held for key in keys])
        return self._only(~is_held), self._only(is_held)

    def _only(self, is_kept: np.ndarray) -> Self:
        kept = np.flatnonzero(is_kept).tolist()
        return dataclasses.replace(
            self, rows=[self.rows[at] for at in kept], targets=[self.targets[at] for at in kept]
        )


def read_labelled_table(
    path: Source, columns: Columns, task: Any, labels: Sequence[Any] = ()
) -> LabelledRows:
    """A class or a number for each row. With no `task` the cells decide which, and with no `labels` those."""
    if table_format(path, encoding=columns.encoding) == "conll":
        raise DataError(f"{path} is a CoNLL file, which is for tagging, but the task is {task}.")
    if len(set(map(column_key, columns.wanted.values()))) < len(columns.wanted):
        chosen = ", ".join(f'{flag} "{column}"' for flag, column in columns.wanted.items())
        raise ConfigError(f"Each flag needs a column of its own, got {chosen}.")
    with open_table(path, columns.wanted, encoding=columns.encoding) as table:
        rows = list(table)
    label: Any = columns.label
    refuse_summaries(rows, [it for it in (columns.text, columns.text_pair) if it is not None], label)
    found = read_labels(rows, label, task=task, names=[cell_text(it) for it in labels])
    if not labels:
        _warn_of_lone_classes(rows, found.names, found.targets)
        is_typed = all(type(row.value(label)) in (bool, int, float) for row in rows)
        labels = [json.loads(name) if is_typed else name for name in found.names]
    return LabelledRows(found.task, tuple(labels), columns, rows, found.targets.tolist())


def _warn_of_lone_classes(rows: Sequence[Row], names: Sequence[str], targets: np.ndarray) -> None:
    """Such a class is often a slip of the keyboard, or a subtotal."""
    if not names:
        return
    lone = np.flatnonzero(np.bincount(targets)[targets] == 1).tolist()
    if lone:
        logging.getLogger("laminax").warning(
            "%s: %s a single row, too few to learn from or to evaluate on: %s. Check for a mistake.",
            rows[0].path,
            "a class has" if len(lone) == 1 else f"{len(lone):,} classes have",
            listed(f'"{names[targets[at]][:40]}" (line {rows[at].line})' for at in lone),
        )
