"""Running an encoder with almost no padding and few shapes to compile, by packing texts into rows."""

import bisect
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from laminax.models import BERTTokenizer, Encoding, Pretrained
from laminax.models.pretrained.packing import Packing, can_pack, reads_first_tokens_only

_TOKENS_A_BATCH, _TEXTS_A_ROW = 2048, 8
_SHORTEST_ROW = 64  # Longer rows double.


class Layout(NamedTuple):
    """The shape of a packed batch, and where each of its texts starts."""

    n_rows: int
    length: int
    starts: list[int]

    def inputs(self, encodings: Iterable[Encoding], first_tokens_only: bool) -> tuple[Any, Any, Packing]:
        """What an encoder takes, for texts in the order of `starts`."""
        arrays: Any = np.zeros((4, self.n_rows * self.length), np.int32)
        arrays[-1] = -1
        for text, (encoding, start) in enumerate(zip(encodings, self.starts, strict=False)):
            size = len(encoding.ids)
            arrays[:, start : start + size] = encoding.ids, encoding.type_ids, range(size), [text] * size
        ids, type_ids, positions, segment_ids = arrays.reshape(4, self.n_rows, -1)
        readout: Any = np.add.outer(self.starts, range(1 if first_tokens_only else self.length)) % ids.size
        return (
            ids,
            type_ids,
            Packing(segment_ids=segment_ids, positions=positions, readout=readout.astype(np.int32)),
        )


def _take_row(waiting: list[tuple[int, int]], length: int, most: int) -> Iterator[tuple[int, int]]:
    """From sorted `(size, index)`, takes the longest that still fit. Gives each one's index and start."""
    start = 0
    for _ in range(most):
        if not (n_fitting := bisect.bisect(waiting, (length - start + 1,))):
            return
        size, index = waiting.pop(n_fitting - 1)
        yield index, start
        start += size


def tightest_layout(sizes: Sequence[int]) -> Layout:
    """One batch with room for a text of each size.

    >>> tightest_layout([2, 5, 3])
    Layout(n_rows=2, length=5, starts=[8, 0, 5])
    """

    def in_rows_of(length: int) -> Layout:
        waiting, starts, n_rows = sorted(zip(sizes, range(len(sizes)), strict=True)), [0] * len(sizes), 0
        while waiting:
            for index, start in _take_row(waiting, length, len(sizes)):
                starts[index] = n_rows * length + start
            n_rows += 1
        return Layout(n_rows, length, starts)

    # Attention makes a token dearer in a longer row.
    layouts = map(in_rows_of, range(max(sizes), 3 * max(sizes) // 2 + 1))
    return min(layouts, key=lambda it: it.n_rows * it.length * (it.length + 512))


def pack(encodings: Sequence[Encoding]) -> Iterator[tuple[Layout, list[int]]]:
    """Batches of a fixed number of tokens, each with the indices of its texts."""
    waiting = sorted((len(encoding.ids), index) for index, encoding in enumerate(encodings))
    while waiting:
        length = max(_SHORTEST_ROW, 1 << (waiting[-1][0] - 1).bit_length())
        n_rows = max(_TOKENS_A_BATCH // length, 1)
        starts = {
            index: row * length + start
            for row in range(n_rows)
            for index, start in _take_row(waiting, length, _TEXTS_A_ROW)
        }
        layout = Layout(n_rows, length, [*starts.values(), *[0] * (n_rows * _TEXTS_A_ROW - len(starts))])
        yield layout, list(starts)


def _padded(encodings: Sequence[Encoding], max_len: int) -> Iterator[tuple[int, int, list[int]]]:
    """For a model that cannot be packed: each batch's rows and length, and the indices of its texts."""
    order = sorted(range(len(encodings)), key=lambda index: -len(encodings[index].ids))
    while order:
        length = min(1 << (len(encodings[order[0]].ids) - 1).bit_length(), max_len)
        n_rows = max(_TOKENS_A_BATCH // length, 1)
        yield n_rows, length, order[:n_rows]
        order = order[n_rows:]


class EncoderRunner:
    """Gives a model's output for each text, in order, with the weights that the model had when given."""

    def __init__(self, model: Pretrained, tokenizer: BERTTokenizer, is_per_token: bool = False) -> None:
        self._model, self._tokenizer, self._is_per_token = model, tokenizer, is_per_token
        self._weights = model.weights
        self._compiled = jax.jit(lambda *given: model.forward_with_state(*given, mode="eval")[0])

    def __call__(self, encodings: Sequence[Encoding]) -> list[np.ndarray]:
        results: list[Any] = [None] * len(encodings)
        for inputs, indices in self._batches(encodings):
            for index, output in zip(
                indices, np.asarray(self._compiled(inputs, self._weights)), strict=False
            ):
                results[index] = (
                    output[: len(encodings[index].ids)] if self._is_per_token else output
                ).copy()
        return results

    def _batches(self, encodings: Sequence[Encoding]) -> Iterator[tuple[Any, list[int]]]:
        if can_pack(self._model):
            first_tokens_only = reads_first_tokens_only(self._model)
            for layout, indices in pack(encodings):
                yield layout.inputs((encodings[index] for index in indices), first_tokens_only), indices
            return
        for n_rows, length, indices in _padded(encodings, self._model.description.max_len):
            yield self._tokenizer.pad([encodings[at] for at in np.resize(indices, n_rows)], length), indices
