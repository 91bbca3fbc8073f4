"""Reading a file of labelled texts, and holding some of it out."""

import collections
import dataclasses
import hashlib
import json
import logging
from collections.abc import Sequence
from typing import Any, Self

import numpy as np

from laminax.data.tables import Row, open_table, read_conll
from laminax.data.tables.labels import read_labels, read_tags
from laminax.data.tables.reading import table_format
from laminax.data.tables.rows import cell_text, column_key, listed
from laminax.data.tables.summaries import refuse_summaries
from laminax.errors import ConfigError, DataError, did_you_mean
from laminax.pipelines.bert.texts import Columns

TASKS = ("classification", "regression", "tagging")
_WORDS = "words"


@dataclasses.dataclass(frozen=True)
class Labelled:
    """Rows with their targets: an index into `labels`, a number, or such an index for each word."""

    task: str
    labels: tuple[Any, ...]  # As the file has them: JSON's numbers and booleans stay so.
    columns: Columns
    rows: Sequence[Row]
    targets: Sequence[Any]

    @classmethod
    def read(cls, path: str, columns: Columns, task: str | None = None, labels: Sequence[Any] = ()) -> Self:
        """The file decides the task and the labels, unless they are given."""
        if task not in (None, *TASKS):
            raise ConfigError(
                f'--task is one of {", ".join(TASKS)}; got "{task}".{did_you_mean(task or "", TASKS)}'
            )
        names = [cell_text(label) for label in labels]
        is_conll = table_format(path) == "conll"
        if task == "tagging" and table_format(path) in ("csv", "jsonl", "xlsx"):
            raise DataError(
                f"Tagging needs a CoNLL file, with a word and its tag on each line. {path} is a table."
            )
        if is_conll and task not in (None, "tagging"):
            raise DataError(f"{path} is a CoNLL file, which is for tagging, but the task is {task}.")
        if is_conll or task == "tagging":
            return cls._read_sentences(path, columns, names)

        if len(set(map(column_key, columns.wanted.values()))) < len(columns.wanted):
            chosen = ", ".join(f'{flag} "{column}"' for flag, column in columns.wanted.items())
            raise ConfigError(f"Each flag needs a column of its own, got {chosen}.")
        with open_table(path, columns.wanted) as table:
            rows = list(table)
        label: Any = columns.label
        refuse_summaries(rows, [it for it in (columns.text, columns.text_pair) if it is not None], label)
        found = read_labels(rows, label, task=task, names=names)  # type: ignore[arg-type]
        if not labels:
            _warn_of_lone_classes(rows, found.names, found.targets)
            is_typed = all(type(row.value(label)) in (bool, int, float) for row in rows)
            labels = [json.loads(name) if is_typed else name for name in found.names]
        return cls(found.task, tuple(labels), columns, rows, found.targets.tolist())

    @classmethod
    def _read_sentences(cls, path: str, columns: Columns, names: Sequence[str]) -> Self:
        sentences = list(read_conll(path))
        tags, targets = read_tags(sentences, names=names)
        if len(tags) < 2:
            raise DataError(f'Every tag in {path} is "{tags[0]}". Training needs at least two tags.')
        rows = [Row(path, it.lines[0], {"text": " ".join(it.words), _WORDS: it.words}) for it in sentences]
        return cls("tagging", tags, Columns(text_pair=columns.text_pair), rows, targets)

    @property
    def names(self) -> list[str]:
        return [cell_text(label) for label in self.labels]

    @property
    def words(self) -> list[Sequence[str]]:
        return [row.cells[_WORDS] for row in self.rows]

    def split(self, share: float, seed: int) -> tuple[Self, Self]:
        """The rows to train on, and about `share` of each class to evaluate on.

        Copies of a text stay on one side, and every class keeps a text in training. The choice follows from
        the texts, not from their order.
        """
        keys = [hashlib.sha256(repr((seed, self.columns.texts(row))).encode()).digest() for row in self.rows]
        classes = self.targets if self.task == "classification" else [0] * len(keys)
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
