r"""Tensor2Tensor's subword vocabularies: one quoted piece a line.

A text is cut wherever letters and digits meet anything else, and a lone space between words is implied.
Each word ends in `_`, so within a word `_` is spelt `\u`, `\` is `\\`, and an unknown character is `\CODE;`.
"""

import itertools
import re
import sys
import unicodedata
from collections.abc import Iterable, Iterator

from laminax.errors import DataError

_ESCAPES = {"\\": "\\\\", "_": "\\u"}
_ESCAPED = re.compile(r"\\(u|\\|\d+;)")


class SubwordTokenizer:
    def __init__(self, lines: list[str], name: str) -> None:
        self._name, self._pieces = name, []
        for number, line in enumerate(lines, 1):
            if len(line) < 2 or line[0] != line[-1] or line[0] not in "'\"":
                raise DataError(
                    f"{name}, line {number}: a subword vocabulary has one quoted piece a line, got "
                    f"{line[:40]!r}. Check vocab_type."
                )
            self._pieces.append(line[1:-1])
        self._ids = {piece: id_ for id_, piece in enumerate(self._pieces)}
        self._sizes = sorted(set(map(len, self._pieces)) - {0}, reverse=True)
        self._alphabet = set("".join(self._pieces)) - {"\n"}
        self.vocab_size = len(self._pieces)

    def encode(self, text: str) -> list[int]:
        words = ["".join(run) for _, run in itertools.groupby(text, _is_alphanumeric)]
        kept = [word for at, word in enumerate(words) if word != " " or at in (0, len(words) - 1)]
        return [id_ for word in kept for id_ in self._longest_first("".join(map(self._escape, word)) + "_")]

    def decode(self, ids: Iterable[int]) -> str:
        text = ""
        for word in filter(None, "".join(self._pieces[id_] for id_ in ids).split("_")):
            word = _ESCAPED.sub(_unescape, word)
            text += " " + word if text and _is_alphanumeric(text[-1]) and _is_alphanumeric(word[0]) else word
        return text

    def _escape(self, character: str) -> str:
        return _ESCAPES.get(character, character if character in self._alphabet else f"\\{ord(character)};")

    def _longest_first(self, word: str) -> Iterator[int]:
        start = 0
        while start < len(word):
            pieces = (word[start : start + size] for size in self._sizes if start + size <= len(word))
            piece = next((piece for piece in pieces if piece in self._ids), None)
            if piece is None:
                raise DataError(f"{self._name} has no piece for {word[start]!r}, which {word[:40]!r} needs.")
            yield self._ids[piece]
            start += len(piece)


def _is_alphanumeric(character: str) -> bool:
    return unicodedata.category(character)[0] in "LN"


def _unescape(match: re.Match[str]) -> str:
    if not match[1].endswith(";"):
        return "_" if match[1] == "u" else "\\"
    code = int(match[1][:-1]) if len(match[1]) < 20 else -1
    is_character = 0 <= code <= sys.maxunicode and not 0xD800 <= code <= 0xDFFF
    return chr(code) if is_character else "\N{REPLACEMENT CHARACTER}"
