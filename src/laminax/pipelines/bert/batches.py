"""Labelled texts as batches of a few padded lengths, in an order that can be resumed."""

import functools
import logging
import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from laminax.config import bindings, configurable
from laminax.data import Inputs
from laminax.data.streams import Indexed, State
from laminax.errors import ConfigError
from laminax.models.pretrained import BERTTokenizer, Encoding
from laminax.pipelines.bert.entities import Scheme, Word, words_in
from laminax.pipelines.bert.labelled import Labelled
from laminax.pipelines.bert.texts import Columns, RowEncoder, windows
from laminax.supervised.trainer_lib import KEY

_MOST_SHAPES = 4
# In running text the tokenizer cuts "U.S." into four words, so the later parts need to learn a tag too.
_LATER_PART_WEIGHT = 0.25


def padded_lengths(lengths: Sequence[int], tokens_a_shape: float) -> list[int]:
    """The few lengths to pad to that cost least, where compiling one more costs `tokens_a_shape` tokens.

    >>> padded_lengths([5] * 100 + [8, 60], 1000), padded_lengths([5] * 100 + [8, 60], 10_000)
    ([5, 60], [60])
    """
    ends, counts = np.unique(lengths, return_counts=True)
    n_up_to = np.cumsum(counts)
    # For each length, the cheapest way to pad the texts up to it, with one more shape allowed in each round.
    costs, choices = n_up_to * ends + float(tokens_a_shape), [[int(end)] for end in ends]
    for _ in range(_MOST_SHAPES - 1):
        for last in reversed(range(1, len(ends))):
            options = costs[:last] + (n_up_to[last] - n_up_to[:last]) * ends[last] + tokens_a_shape
            if options[before := int(options.argmin())] < costs[last]:
                costs[last], choices[last] = options[before], [*choices[before], int(ends[last])]
    return choices[-1]


class Batches:
    """Gives `(token_ids, type_ids, idx, targets, weights)`. Rows that fill up a batch have no weight."""

    def __init__(
        self, data: Labelled, tokenizer: BERTTokenizer, batch_size: int, tokens_a_shape: float
    ) -> None:
        self.data, self._tokenizer, self.batch_size = data, tokenizer, min(batch_size, len(data.rows))
        encode = RowEncoder(tokenizer, data.columns, align=data.task == "tagging")
        self.encodings: list[Encoding] = [it for window in windows(data.rows) for it in encode(window)]
        encode.report()
        sizes = [len(encoding.ids) for encoding in self.encodings]
        self.lengths = padded_lengths(sizes, tokens_a_shape)
        self._padded = np.array(self.lengths)[np.searchsorted(self.lengths, sizes)]
        self.words: list[list[Word]] = []
        if data.task == "tagging":
            self.words, self._scheme = list(map(words_in, self.encodings, data.words)), Scheme(data.names)

    def __len__(self) -> int:
        """How many batches hold every text once."""
        return -(-len(self.encodings) // self.batch_size)

    def once(self) -> Indexed:
        groups = self._grouped(np.arange(len(self.encodings)))
        return Indexed(lambda position: self._batch(groups[position]), len(self))

    def epochs(self, seed: int) -> Indexed:
        """Without end. Each epoch has batches of its own, in an order of its own."""

        @functools.lru_cache(maxsize=1)
        def groups(epoch: int) -> list[np.ndarray]:
            generator = np.random.default_rng([seed, epoch])
            in_order = self._grouped(generator.permutation(len(self.encodings)))
            return [in_order[at] for at in generator.permutation(len(self))]

        checksum = 0
        for encoding, target in zip(self.encodings, self.data.targets, strict=True):
            checksum = zlib.crc32(repr((encoding.ids, np.asarray(target).tolist())).encode(), checksum)
        return _Checked(lambda at: self._batch(groups(at // len(self))[at % len(self)]), checksum)

    def _grouped(self, order: np.ndarray) -> list[np.ndarray]:
        order = order[np.argsort(self._padded[order], kind="stable")]
        # Even sizes, since a last batch of one text would move the weights as far as a full one.
        return np.array_split(order, len(self))

    def _batch(self, indices: np.ndarray) -> tuple[np.ndarray, ...]:
        filled, length = np.resize(indices, self.batch_size), self._padded[indices].max()
        inputs = self._tokenizer.pad([self.encodings[at] for at in filled], length)
        if self.data.task != "tagging":
            dtype = np.float32 if self.data.task == "regression" else np.int32
            targets = np.array([self.data.targets[at] for at in filled], dtype)
            return *inputs, targets, (np.arange(len(filled)) < len(indices)).astype(np.float32)
        targets, weights = np.zeros_like(inputs[0]), np.zeros(inputs[0].shape, np.float32)
        for row, at in enumerate(indices):
            for (_, tokens), tag in zip(self.words[at], self.data.targets[at], strict=True):
                if tokens:
                    targets[row, tokens[0]], weights[row, tokens[0]] = tag, 1
                if tokens[1:] and (later := self._scheme.carried_on(tag)) is not None:
                    targets[row, tokens[1:]], weights[row, tokens[1:]] = later, _LATER_PART_WEIGHT
        return *inputs, targets, weights


class _Checked(Indexed):
    """Says so if it resumes on other data than it was saved with."""

    def __init__(self, item_at: Any, checksum: int) -> None:
        super().__init__(item_at)
        self._checksum = checksum

    def _save(self) -> State:
        return super()._save() | {"checksum": self._checksum}

    def _restore(self, state: State) -> None:
        super()._restore(state)
        if state["checksum"] != self._checksum:
            logging.getLogger("laminax").warning(
                "The training texts or labels have changed since the run was saved."
            )


@configurable
def labelled_inputs(
    train_path: str,
    path: str | None,
    text: str,
    text_pair: str | None,
    label: str | None,
    task: str,
    labels: Sequence[Any],
    batch_size: int,
    held_out: float,
    seed: int,
) -> Inputs:
    """What a fine-tuning run evaluates on: `path`, or else its held-out part of `train_path`.

    `finetune` binds every argument, so that `laminax eval` and `laminax predict` read files as it did.
    """
    if (run := bindings.value(f"{KEY}.output_dir")) is None:
        raise ConfigError("This config records a fine-tuning run. Start or resume one with laminax finetune.")
    data = Labelled.read(path or train_path, Columns(text, text_pair, label), task, labels)
    data = data if path else data.split(held_out, seed)[1]
    batches = Batches(data, BERTTokenizer.from_folder(run), batch_size, tokens_a_shape=20_000)
    return Inputs(lambda n_devices: batches.once())
