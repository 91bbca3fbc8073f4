"""Finds where in a text each token came from. From version 1.0, the `tokenizers` library no longer says.

The text and the pieces are folded alike, to what normalising cannot change, and then read side by side.
"""

import functools
import re
import string
import unicodedata
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

Span: TypeAlias = tuple[int, int]

_SPACE_MARK = "\N{LOWER ONE EIGHTH BLOCK}"  # SentencePiece writes it for a space.
_IDEOGRAPH = re.compile(
    "[\u3400-\u4dbf\u4e00-\u9fff\uf900-\ufaff"
    "\U00020000-\U0002a6df\U0002a700-\U0002b81f\U0002b920-\U0002ceaf\U0002f800-\U0002fa1f]"
)


class Aligner:
    """Aligns the tokens of a WordPiece or a SentencePiece vocabulary, given its `tokenizer.json`."""

    def __init__(
        self, definition: dict[str, Any], spell: Callable[[int], str], splits_special_tokens: bool
    ) -> None:
        model, normalizer = definition["model"], definition.get("normalizer") or {}
        self._spell, self._prefix = spell, model.get("continuing_subword_prefix")
        self._unknown = model.get("unk_token") or (
            spell(model["unk_id"]) if model.get("unk_id") is not None else None
        )
        added = definition.get("added_tokens", ())
        self._whole = tuple(it["content"] for it in added if not (splits_special_tokens and it["special"]))
        is_bert = normalizer.get("type") == "BertNormalizer"
        strip = normalizer.get("strip_accents")
        self._strips_accents = normalizer.get("lowercase", False) if strip is None else strip
        self._strips_accents |= "StripAccents" in str(normalizer)
        self._splits_ideographs = is_bert and normalizer["handle_chinese_chars"]
        self._form = "NFD" if is_bert else "NFKD"

    def align(self, text: str, ids: Sequence[int]) -> tuple[list[Span], list[int]]:
        """Each token's start and end in the text, and the number of its word."""
        parts = [_fold(character, self._form, self._strips_accents) for character in text]
        folded, origins = "".join(parts), [index for index, part in enumerate(parts) for _ in part]
        pieces = [self._spell(id_) for id_ in ids]
        spans: list[Span] = []
        words: list[int] = []
        at, word = 0, -1
        for index, piece in enumerate(pieces):
            end = at + len(self._surface(piece))
            if piece == self._unknown and at < len(folded) and not self._spells(piece, text, origins[at]):
                if self._prefix:
                    end = self._end_of_word(text, origins, at)
                else:
                    end = self._end_of_unknown(text, folded, origins, at, pieces[index + 1 : index + 2])
            end = min(end, len(folded))
            start = origins[at] if at < len(folded) else len(text)
            spans.append((start, origins[end - 1] + 1 if end > at else start))
            continues = piece.startswith(self._prefix) if self._prefix else not piece.startswith(_SPACE_MARK)
            word += not (continues and words)
            words.append(word)
            at = end
        return spans, words

    def _spells(self, piece: str, text: str, at: int) -> bool:
        return piece in self._whole and text.startswith(piece, at)

    def _surface(self, piece: str) -> str:
        piece = piece.removeprefix(self._prefix) if self._prefix else piece.replace(_SPACE_MARK, "")
        return "".join(_fold(character, self._form, self._strips_accents) for character in piece)

    def _end_of_word(self, text: str, origins: list[int], at: int) -> int:
        """WordPiece's unknown token stands for a whole word."""
        end = at + 1
        while end < len(origins):
            left, right = origins[end - 1], origins[end]
            if left != right and (
                self._stands_alone(text[left])
                or self._stands_alone(text[right])
                or any(map(_is_space, text[left:right]))
                or text.startswith(self._whole, right)
            ):
                break
            end += 1
        return end

    def _end_of_unknown(self, text: str, folded: str, origins: list[int], at: int, after: list[str]) -> int:
        """SentencePiece's stands for the characters up to a space or the next piece."""
        following = self._surface(after[0]) if after and not after[0].startswith(_SPACE_MARK) else ""
        end = at + 1
        while end < len(folded) and not any(map(_is_space, text[origins[end - 1] : origins[end]])):
            if following and folded.startswith(following, end):
                break
            end += 1
        return end

    def _stands_alone(self, character: str) -> bool:
        # Stripping accents can leave punctuation, as it leaves "=" of the sign for "not equal".
        base = unicodedata.normalize("NFD", character)[0] if self._strips_accents else character
        is_punctuation = base in string.punctuation or unicodedata.category(base).startswith("P")
        return is_punctuation or (self._splits_ideographs and bool(_IDEOGRAPH.match(character)))


def _is_space(character: str) -> bool:
    return character in "\t\n\r" or unicodedata.category(character).startswith("Z")


@functools.lru_cache(maxsize=1 << 14)
def _fold(character: str, form: Any, strips_accents: bool) -> str:
    """A character decomposed and in lower case; nothing for one that no piece holds."""
    dropped = ("Z", "Cc", "Cf", "Co", "Mn") if strips_accents else ("Z", "Cc", "Cf", "Co")
    parts = unicodedata.normalize(form, character.lower()).replace("\N{REPLACEMENT CHARACTER}", "")
    return "".join(part for part in parts if not unicodedata.category(part).startswith(dropped))
