"""Tokenizers: text to ids and back."""

import codecs
import json
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, Self

import tokenizers

from laminax.arguments import PathLike
from laminax.config import configurable
from laminax.data.text_files import open_text
from laminax.errors import DataError

__all__ = ["ByteTokenizer", "Tokenizer"]

FILE_NAME = "tokenizer.json"
# Ids 0 and 1 of a learnt vocabulary. As the library's special tokens they would swallow their own spelling
# in a text, so they are plain pieces that no text reaches, and `decode` hides them.
RESERVED = ["<pad>", "</s>"]


class Tokenizer:
    """A tokenizer of the `tokenizers` library, built from the text of a `tokenizer.json`.

    `backend` is the library's object that encodes and decodes. Any padding or truncation that the file asks
    for is switched off, so `encode` loses nothing.

    >>> model = {"type": "WordLevel", "vocab": {"?": 0, "hello": 1}, "unk_token": "?"}
    >>> Tokenizer(json.dumps({"version": "1.0", "model": model})).encode("hello")
    [1]
    """

    def __init__(self, definition: str, name: str = "The tokenizer's definition") -> None:
        self.definition = definition
        try:
            settings = json.loads(definition) | {"padding": None, "truncation": None}
            built: Any = tokenizers.Tokenizer.from_str(json.dumps(settings))
            # From version 1.0 of the library, a definition must be compiled before use.
            self.backend = built.compile() if hasattr(built, "compile") else built
        except Exception as error:  # The library raises the bare class.
            raise DataError(f"{name} is not a valid {FILE_NAME}: {error}.") from None
        self.vocab_size: int = max(self.backend.get_vocab().values(), default=-1) + 1
        if not self.vocab_size:
            raise DataError(f"{name} has an empty vocabulary.")
        self._hidden = {id_ for id_, piece in enumerate(RESERVED) if self.token_id(piece) == id_}

    @classmethod
    def from_folder(cls, folder: PathLike) -> Self:
        """Reads `tokenizer.json` in a run folder or a Hugging Face folder."""
        path = Path(folder, FILE_NAME)
        with open_text(path) as file:
            return cls(file.read(), str(path))

    def save(self, folder: PathLike) -> None:
        """Writes `tokenizer.json`, whole or not at all."""
        Path(folder).mkdir(parents=True, exist_ok=True)
        partial = Path(folder, f".{FILE_NAME}.{os.getpid()}")
        try:
            with open(partial, "w", encoding="utf-8") as file:
                file.write(self.definition)
                file.flush()
                os.fsync(file.fileno())
            partial.replace(Path(folder, FILE_NAME))
        finally:
            partial.unlink(missing_ok=True)

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        """The text's ids, with those that the definition puts round a text, such as BERT's [CLS]."""
        return self.backend.encode(text, add_special_tokens=add_special_tokens).ids

    def decode(self, ids: Iterable[int]) -> str:
        """The text, without special tokens."""
        checked = (checked_id(id_, self.vocab_size) for id_ in ids)
        return self.backend.decode([id_ for id_ in checked if id_ not in self._hidden])

    def decode_stream(self, ids: Iterable[int]) -> Iterator[str]:
        """The text in pieces, as the ids arrive. A character that is split across tokens comes whole."""
        # The ids last shown stay in view, since spacing can depend on the token before.
        shown: list[int] = []
        waiting: list[int] = []
        text = ""
        for id_ in ids:
            waiting.append(id_)
            text = self.decode(shown + waiting)[len(self.decode(shown)) :]
            if text and not text.endswith("\N{REPLACEMENT CHARACTER}"):
                yield text
                shown, waiting, text = waiting, [], ""
        if text:
            yield text

    def token_id(self, piece: str) -> int | None:
        """The id of a piece as the vocabulary spells it; None if it has no such piece."""
        return self.backend.token_to_id(piece)


@configurable
class ByteTokenizer:
    """UTF-8 bytes as ids. It needs no file.

    >>> ByteTokenizer().encode("né"), list(ByteTokenizer().decode_stream([110, 195, 169]))
    ([110, 195, 169], ['n', 'é'])
    """

    vocab_size = 256

    def __init__(self) -> None:
        pass

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        return list(text.encode())

    def decode(self, ids: Iterable[int]) -> str:
        """Bytes that are not UTF-8 show as the replacement character."""
        return "".join(self.decode_stream(ids))

    def decode_stream(self, ids: Iterable[int]) -> Iterator[str]:
        chunks = (bytes([checked_id(id_, self.vocab_size)]) for id_ in ids)
        return codecs.iterdecode(chunks, "utf-8", "replace")

    def save(self, folder: PathLike) -> None:
        """Writes nothing: a run with no tokenizer file reads bytes."""


def checked_id(id_: int, vocab_size: int) -> int:
    if not 0 <= id_ < vocab_size:
        raise DataError(f"Token id {id_} is outside the vocabulary, which has ids 0 to {vocab_size - 1}.")
    return int(id_)
