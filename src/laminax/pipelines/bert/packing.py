"""Running BERT with almost no padding, and few shapes to compile, by packing several texts into each row."""

import bisect
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from laminax.layers import Layer, Serial, Tanh
from laminax.layers.base import tree
from laminax.models import Encoding, Pretrained

_TOKENS_A_BATCH, _TEXTS_A_ROW = 2048, 8
_SHORTEST_ROW = 64  # Longer rows double.


class PackedBatch(NamedTuple):
    token_ids: Any  # [rows, length]
    type_ids: Any
    positions: Any  # Counted from the start of the token's own text.
    owners: Any  # Which text a token belongs to; -1 at padding.
    starts: Any  # [texts], counted through the rows.


class Layout(NamedTuple):
    """The shape of a packed batch, and where each of its texts starts."""

    n_rows: int
    length: int
    starts: list[int]

    def filled(self, encodings: Iterable[Encoding]) -> PackedBatch:
        arrays = np.zeros((4, self.n_rows * self.length), np.int32)
        arrays[-1] = -1
        for owner, (encoding, start) in enumerate(zip(encodings, self.starts, strict=False)):
            size = len(encoding.ids)
            arrays[:, start : start + size] = encoding.ids, encoding.type_ids, range(size), [owner] * size
        return PackedBatch._make([*arrays.reshape(4, self.n_rows, -1), np.array(self.starts, np.int32)])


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


def pack(encodings: Sequence[Encoding]) -> Iterator[tuple[PackedBatch, list[int]]]:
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
        yield layout.filled(encodings[index] for index in starts), list(starts)


class PackedBERT(Layer):
    """A BERT with a head, on a `PackedBatch`. It has the same weights at the same paths.

    No text sees another, so the output is the model's on the same texts, each padded to a row of its own.
    """

    _is_transparent = True

    def __init__(self, model: Pretrained) -> None:
        super().__init__(n_in=len(PackedBatch._fields), sublayers_to_print=[model])
        self.model = model  # First, so that it gives the weights their paths.
        parts: dict[str, Layer] = {}
        for layer, path in tree.walk(model):
            parts.setdefault(path, layer)
        self.tables = [parts[f"embeddings/{name}"] for name in ("tokens", "types", "positions")]
        after_tables = parts["embeddings"].sublayers[
            parts["embeddings"].sublayers.index(self.tables[-1]) + 1 :
        ]
        *blocks, last = (parts[f"block_{index}"] for index in range(model.description.settings["n_layers"]))
        # After the last attention each position is on its own, so only those that the head reads go on.
        self.mixing, self.finishing = (
            Serial(after_tables, blocks, last.sublayers[0]),
            Serial(last.sublayers[1:]),
        )
        self.pooler, self.head = Serial(parts["pooler"], Tanh()), parts["head"]

    def forward(self, inputs: Any) -> jax.Array:
        token_ids, type_ids, positions, owners, starts = inputs
        tokens, types, position_table = self.tables
        vectors = tokens(token_ids) + types(type_ids) + position_table.weights[positions]
        vectors, _ = self.mixing((vectors, owners[:, None, :, None] == owners[:, None, None, :]))
        vectors = vectors.reshape(owners.size, -1)
        spans = (starts[:, None] + jnp.arange(owners.shape[1])) % owners.size  # A row from each text's start.
        if self.model.description.task == "tagging":
            return self.head((vectors, self.finishing(vectors)))[spans]
        if self.model.description.task == "embedding":
            is_own = owners.ravel()[spans] == jnp.arange(len(starts))[:, None]
            return self.head((vectors, self.finishing(vectors)[spans], is_own))
        first = self.finishing(vectors[starts])
        return self.head((self.pooler(first), first))


class PackedRunner:
    """Gives a model's output for each text, in order, with the weights that the model had when given."""

    def __init__(self, model: Pretrained) -> None:
        layer = PackedBERT(model)
        self._weights, self._is_by_token = layer.weights, model.description.task == "tagging"
        self._compiled = jax.jit(
            lambda batch, weights: layer.forward_with_state(batch, weights, mode="eval")[0]
        )

    def __call__(self, encodings: Sequence[Encoding]) -> list[np.ndarray]:
        results: list[Any] = [None] * len(encodings)
        for batch, indices in pack(encodings):
            outputs = np.asarray(self._compiled(tuple(batch), self._weights))
            for index, output in zip(indices, outputs, strict=False):
                results[index] = (output[: len(encodings[index].ids)] if self._is_by_token else output).copy()
        return results
