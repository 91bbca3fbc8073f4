"""CoNLL: a word on each line with its tag last, and an empty line after each sentence."""

import itertools
import re
from collections import Counter
from collections.abc import Generator, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from laminax.arguments import PathLike
from laminax.data.tables.rows import MAX_CELL_CHARS, TextFile, error_at, shown
from laminax.errors import DataError

_ENTITY_TAG = re.compile(r"O|[BIESLU](?:-\S+)?")
_SAMPLE_LINES = 1000


@dataclass(frozen=True, slots=True)
class Sentence:
    """Words with the line of each, and their tags unless the file has none."""

    path: str
    lines: tuple[int, ...]
    words: tuple[str, ...]
    tags: tuple[str, ...] | None


class _Layout(NamedTuple):
    width: int
    word_column: int
    tags: frozenset[str]


def read_conll(path: PathLike, *, encoding: str | None = None) -> Generator[Sentence, None, None]:
    r"""Streams the sentences of a CoNLL file, skipping comments and `-DOCSTART-` lines.

    >>> import pathlib, tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     path = pathlib.Path(folder, "train.conll")
    ...     _ = path.write_text("# id = 1\nin O\nOslo B-LOC\n\n#rain O\n")
    ...     [(sentence.words, sentence.tags) for sentence in read_conll(path)]
    [(('in', 'Oslo'), ('O', 'B-LOC')), (('#rain',), ('O',))]
    """
    with TextFile(path, encoding) as file:
        yield from read_sentences(file)


def read_sentences(file: TextFile) -> Iterator[Sentence]:
    layout = _find_layout(file)
    tokens: list[tuple[int, str, str]] = []
    size = n_words = 0
    for number, line in itertools.chain(file.lines(), [(0, "")]):
        fields = _fields(line)
        if not fields or fields[0] == "-DOCSTART-":
            if tokens:
                lines, words, tags = zip(*tokens, strict=True)
                yield Sentence(file.path, lines, words, tags if layout.width > 1 else None)
            tokens, size = [], 0
        elif not _is_comment(line, fields, layout, in_sentence=bool(tokens)):
            if len(fields) != layout.width:
                problem = f"other lines have {layout.width} columns but this has {len(fields)}"
                raise error_at(
                    file.path, number, f"{problem} ({shown(line.strip())}). Give it a word and a tag."
                )
            tokens.append((number, fields[layout.word_column], fields[-1]))
            n_words += 1
            if (size := size + len(line)) > MAX_CELL_CHARS:
                problem = f"the sentence is over the limit of {MAX_CELL_CHARS:,} characters."
                raise error_at(file.path, tokens[0][0], f"{problem} End each one with an empty line.")
    if not n_words:
        raise DataError(f"{file.path} is empty.")


def looks_like_conll(file: TextFile) -> bool:
    """Whether the file starts with words that have entity tags, and no header."""
    rows = _first_tokens(file)
    tags = [row[-1] for row in rows if len(row) > 1 and _ENTITY_TAG.fullmatch(row[-1])]
    has_header = bool(rows) and not _ENTITY_TAG.fullmatch(rows[0][-1])
    return not has_header and len(tags) > 0.9 * len(rows) and any(tag == "O" or "-" in tag for tag in tags)


def _fields(line: str) -> list[str]:
    # Where tabs separate, a word may hold a space. A no-break space never separates.
    parts = line.lstrip("\ufeff").split("\t" if "\t" in line.strip() else " ")
    return [field for part in parts if (field := part.strip(" \t\n"))] if line.strip() else []


def _first_tokens(file: TextFile) -> list[list[str]]:
    """The fields of the first lines that surely hold a word."""
    rows = (_fields(line) for line in file.first_lines(_SAMPLE_LINES) if not line.startswith("#"))
    return [fields for fields in rows if fields and fields[0] != "-DOCSTART-"]


def _find_layout(file: TextFile) -> _Layout:
    rows = _first_tokens(file) or [["word", "O"]]
    width = Counter(map(len, rows)).most_common(1)[0][0]
    numbered = width > 2 and sum(row[0].isdecimal() for row in rows) > 0.8 * len(rows)
    if numbered and width > 3:
        raise DataError(
            f"{file.path} has numbered words and {width} columns, as CoNLL-U does, so its tag could be any "
            "of several. Keep only the columns of the word and the tag."
        )
    return _Layout(width, int(numbered), frozenset(row[-1] for row in rows))


def _is_comment(line: str, fields: list[str], layout: _Layout, in_sentence: bool) -> bool:
    """A line that starts with # is a word if it has the shape of one: tweets are full of them."""
    if not line.startswith("#") or len(fields) == 1:
        return False
    if len(fields) != layout.width:
        return not in_sentence or (fields[0] == "#" and len(fields) > layout.width)
    is_tag = fields[-1] in layout.tags or fields[-1].isupper() or _ENTITY_TAG.fullmatch(fields[-1])
    return not (in_sentence or is_tag or "\t" in line)
