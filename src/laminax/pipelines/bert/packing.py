"""Running BERT on many texts with almost no padding, by packing several into each row."""

import bisect
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from laminax.layers import Layer, Serial, Tanh
from laminax.layers.base import tree
from laminax.models.pretrained import Encoding, Pretrained

_TOKENS_A_BATCH = 2048
_TEXTS_A_ROW = 8
_SHORTEST_ROW = 64  # Longer rows double, so that few shapes are compiled.


class PackedBatch(NamedTuple):
    token_ids: Any  # [rows, length]
    type_ids: Any
    positions: Any  # Counted from the start of the token's own text.
    slots: Any  # Which of its row's texts a token belongs to; -1 at padding.
    starts: Any  # [rows, texts]


class Place(NamedTuple):
    text: int
    row: int
    slot: int


def pack(encodings: Sequence[Encoding]) -> Iterator[tuple[PackedBatch, list[Place]]]:
    """Batches, with the place of each text in them. A row takes the longest text that still fits."""
    waiting = sorted((len(encoding.ids), index) for index, encoding in enumerate(encodings))
    while waiting:
        length = max(_SHORTEST_ROW, 1 << (waiting[-1][0] - 1).bit_length())
        n_rows = max(_TOKENS_A_BATCH // length, 1)
        token_ids, type_ids, positions = np.zeros((3, n_rows, length), np.int32)
        slots, starts = np.full_like(positions, -1), np.zeros((n_rows, _TEXTS_A_ROW), np.int32)
        places = []
        for row in range(n_rows):
            start = 0
            for slot in range(_TEXTS_A_ROW):
                if not (n_fitting := bisect.bisect(waiting, (length - start, len(encodings)))):
                    break
                size, index = waiting.pop(n_fitting - 1)
                span = row, slice(start, start + size)
                token_ids[span], type_ids[span] = encodings[index].ids, encodings[index].type_ids
                positions[span], slots[span], starts[row, slot] = range(size), slot, start
                places.append(Place(index, row, slot))
                start += size
        yield PackedBatch(token_ids, type_ids, positions, slots, starts), places


class PackedBERT(Layer):
    """A BERT's own layers on a `PackedBatch`. No text sees another, so each gets the output it would alone.

    It gives `[rows, length, ...]` for tagging, and otherwise `[rows, texts, ...]`.
    """

    def __init__(self, model: Pretrained) -> None:
        super().__init__(n_in=len(PackedBatch._fields))
        parts: dict[str, Layer] = {}
        for layer, path in tree.walk(model):
            parts.setdefault(path, layer)
        self.task = model.description.task
        self.embeddings = [parts[f"embeddings/{name}"] for name in ("tokens", "types", "positions", "norm")]
        *blocks, last = (parts[f"block_{index}"] for index in range(model.description.settings["n_layers"]))
        # After the last attention each position is on its own, so only those that the head reads go on.
        self.mixing, self.finishing = Serial(blocks, last.sublayers[0]), Serial(last.sublayers[1:])
        self.pooler, self.head = Serial(parts["pooler"], Tanh()), parts["head"]

    def forward(self, inputs: Any) -> jax.Array:
        token_ids, type_ids, positions, slots, starts = inputs
        tokens, types, position_table, norm = self.embeddings
        vectors = norm(tokens(token_ids) + types(type_ids) + position_table.weights[positions])
        vectors, _ = self.mixing((vectors, slots[:, None, :, None] == slots[:, None, None, :]))
        if self.task == "tagging":
            return self.head((vectors[:, 0], self.finishing(vectors)))

        rows = jnp.arange(len(starts))[:, None]
        if self.task != "embedding":
            first = self.finishing(vectors[rows, starts])
            return self.head((self.pooler(first), first))

        # The head pools rows of one text, so each text gets a view of its row that starts with it.
        n_texts, length = starts.shape[1], vectors.shape[1]
        turned = rows[..., None], (starts[..., None] + jnp.arange(length)) % length
        views = self.finishing(vectors)[turned].reshape(starts.size, length, -1)
        is_own = (slots[turned] == jnp.arange(n_texts)[:, None]).reshape(starts.size, length)
        return self.head((views[:, 0], views, is_own)).reshape(*starts.shape, -1)


class PackedRunner:
    """Gives a model's output for each text, in order, with the weights that the model had when given."""

    def __init__(self, model: Pretrained) -> None:
        self._layer = layer = PackedBERT(model)
        self._weights = layer.weights
        self._compiled = jax.jit(
            lambda batch, weights: layer.forward_with_state(batch, weights, mode="eval")[0]
        )

    def __call__(self, encodings: Sequence[Encoding]) -> list[np.ndarray]:
        results: list[Any] = [None] * len(encodings)
        for batch, places in pack(encodings):
            outputs = np.asarray(self._compiled(tuple(batch), self._weights))
            for text, row, slot in places:
                is_by_token = self._layer.task == "tagging"
                results[text] = outputs[row, batch.slots[row] == slot if is_by_token else slot].copy()
        return results
