"""Labelled texts as tokens, with a target for each text or for each word."""

import zlib

import numpy as np

from laminax.models import BERTTokenizer, Encoding
from laminax.pipelines.bert.entities import Scheme, Word, words_in
from laminax.pipelines.bert.labelled import Labelled
from laminax.pipelines.bert.texts import RowEncoder, windows

# In running text the tokenizer cuts "U.S." into four words, so the later parts need to learn a tag too.
_LATER_PART_WEIGHT = 0.25


class Examples:
    def __init__(self, data: Labelled, tokenizer: BERTTokenizer) -> None:
        self.data, self.tokenizer = data, tokenizer
        encode = RowEncoder(tokenizer, data.columns, align=data.task == "tagging")
        self.encodings: list[Encoding] = [it for window in windows(data.rows) for it in encode(window)]
        encode.report()
        self.sizes = np.array([len(encoding.ids) for encoding in self.encodings])
        self.words: list[list[Word]] = []
        if data.task == "tagging":
            self.words, self._scheme = list(map(words_in, self.encodings, data.words)), Scheme(data.names)

    def targets(self, indices: np.ndarray, n_rows: int, length: int) -> tuple[np.ndarray, np.ndarray]:
        """The targets of these texts and their weights, filled up with rows that have no weight."""
        shape = (n_rows, length) if self.data.task == "tagging" else (n_rows,)
        targets = np.zeros(shape, np.float32 if self.data.task == "regression" else np.int32)
        weights = np.zeros(shape, np.float32)
        for row, at in enumerate(indices.tolist()):
            if self.data.task != "tagging":
                targets[row], weights[row] = self.data.targets[at], 1
                continue
            for (_, tokens), tag in zip(self.words[at], self.data.targets[at], strict=True):
                if tokens:
                    targets[row, tokens[0]], weights[row, tokens[0]] = tag, 1
                if tokens[1:] and (later := self._scheme.carried_on(tag)) is not None:
                    targets[row, tokens[1:]], weights[row, tokens[1:]] = later, _LATER_PART_WEIGHT
        return targets, weights

    def checksum(self) -> int:
        ids = np.concatenate([encoding.ids for encoding in self.encodings], dtype=np.int32)
        return zlib.crc32(
            np.hstack(self.data.targets).astype(np.float32).tobytes(), zlib.crc32(ids.tobytes())
        )
