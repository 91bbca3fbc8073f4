"""Labelled texts as batches of very few shapes, in an order that can be resumed."""

import abc
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from laminax.config import bindings, configurable
from laminax.data import Inputs
from laminax.data.streams import Indexed, State
from laminax.errors import CheckpointError, ConfigError
from laminax.models import BERTTokenizer
from laminax.pipelines.bert.examples import Examples
from laminax.pipelines.bert.labelled import Labelled
from laminax.pipelines.bert.packing import tightest_layout
from laminax.pipelines.bert.texts import Columns
from laminax.supervised.trainer_lib import KEY

_MOST_SHAPES = 4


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


class Batches(abc.ABC):
    """Gives a model's inputs, then targets and weights.

    Batches are even in size, since a last one of one text would move the weights as far as a full one.
    """

    shapes: list[tuple[int, int]]  # Of the token ids.

    def __init__(self, examples: Examples, batch_size: int) -> None:
        self.examples, self._n_texts = examples, len(examples.sizes)
        self._n_batches = -(-self._n_texts // batch_size)

    def __len__(self) -> int:
        """How many batches hold every text once."""
        return self._n_batches

    def once(self) -> Indexed:
        groups = self._grouped(np.arange(self._n_texts))
        return Indexed(lambda position: self._batch(groups[position]), len(self))

    def epochs(self, seed: int, eval_checksum: int = 0) -> Indexed:
        """Without end. Each epoch has batches of its own, in an order of its own."""

        @functools.lru_cache(maxsize=1)
        def groups(epoch: int) -> list[np.ndarray]:
            generator = np.random.default_rng([seed, epoch])
            in_order = self._grouped(generator.permutation(self._n_texts))
            return [in_order[at] for at in generator.permutation(len(self))]

        return _Checked(
            lambda at: self._batch(groups(at // len(self))[at % len(self)]),
            self.examples.checksum() ^ (eval_checksum << 32),
        )

    @abc.abstractmethod
    def _grouped(self, order: np.ndarray) -> list[np.ndarray]:
        """The indices of each batch's texts. `order` decides whatever their lengths do not."""

    @abc.abstractmethod
    def _batch(self, indices: np.ndarray) -> tuple[np.ndarray, ...]: ...


class PaddedBatches(Batches):
    """For `BERT`: texts of like lengths, each in a row of its own."""

    def __init__(self, examples: Examples, batch_size: int, tokens_a_shape: float) -> None:
        super().__init__(examples, batch_size)
        lengths = padded_lengths(examples.sizes.tolist(), tokens_a_shape)
        self.shapes = [(batch_size, length) for length in lengths]
        self._padded = np.array(lengths)[np.searchsorted(lengths, examples.sizes)]
        self.n_tokens = int(self._padded.sum())

    def _grouped(self, order: np.ndarray) -> list[np.ndarray]:
        return np.array_split(order[np.argsort(self._padded[order], kind="stable")], len(self))

    def _batch(self, indices: np.ndarray) -> tuple[np.ndarray, ...]:
        n_rows, length = self.shapes[0][0], self._padded[indices].max()
        encodings = [self.examples.encodings[at] for at in np.resize(indices, n_rows)]
        return *self.examples.tokenizer.pad(encodings, length), *self.examples.targets(
            indices, n_rows, length
        )


class PackedBatches(Batches):
    """For `PackedBERT`, all in one shape.

    The texts are ranked by length and cut into as many bands as a batch has texts. A batch draws one from
    each band, into a place as long as the band's longest.
    """

    def __init__(self, examples: Examples, batch_size: int) -> None:
        super().__init__(examples, batch_size)
        self._layout = tightest_layout(np.sort(examples.sizes)[:: -len(self)].tolist())
        self.shapes = [self._layout[:2]]
        self.n_tokens = len(self) * self._layout.n_rows * self._layout.length

    def _grouped(self, order: np.ndarray) -> list[np.ndarray]:
        ranked = np.argsort(-self.examples.sizes[order], kind="stable")
        bands = [np.sort(ranked[start : start + len(self)]) for start in range(0, len(ranked), len(self))]
        drawn = order[np.concatenate(bands)]
        return [drawn[start :: len(self)] for start in range(len(self))]

    def _batch(self, indices: np.ndarray) -> tuple[np.ndarray, ...]:
        inputs = self._layout.filled(self.examples.encodings[at] for at in indices)
        return *inputs, *self.examples.targets(indices, len(inputs.starts), self._layout.length)


class _Checked(Indexed):
    """Refuses to resume on other data than it was saved with."""

    def __init__(self, item_at: Any, checksum: int) -> None:
        super().__init__(item_at)
        self._checksum = checksum

    def _save(self) -> State:
        return super()._save() | {"checksum": self._checksum}

    def _restore(self, state: State) -> None:
        super()._restore(state)
        if state["checksum"] != self._checksum:
            raise CheckpointError(
                "The texts or labels have changed since the run was saved, so its checkpoints cannot be "
                "compared with new ones. Choose another --output-dir."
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
    batches = PaddedBatches(Examples(data, BERTTokenizer.from_folder(run)), batch_size, tokens_a_shape=20_000)
    return Inputs(lambda n_devices: batches.once())
