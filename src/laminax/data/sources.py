"""A source over examples in memory."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from laminax.arguments import require_counts
from laminax.config import configurable
from laminax.data.streams import Example, Indexed, Source, Stream
from laminax.errors import DataError


@configurable
def Examples(sequence: Any, *, shuffle: bool = False, repeat: bool = False, seed: int = 0) -> Source:
    """Streams a list of examples, or the rows of an array, or of a tuple or dict of arrays.

    `shuffle` draws a new order for each epoch, and `repeat` goes on without end. The state is one number.

    >>> features, labels = np.zeros((3, 2)), np.array([7, 8, 9])
    >>> next(Examples((features, labels))())
    (array([0., 0.]), np.int64(7))
    """
    require_counts("Examples", seed=seed, least=0)
    size, row = _rows(sequence)
    if repeat and not size:
        raise DataError("Examples has no examples to repeat.")

    def source(stream: Any = None) -> Stream:
        @functools.lru_cache(maxsize=1)
        def order(epoch: int) -> np.ndarray:
            return np.random.default_rng([seed, epoch]).permutation(size)

        def example_at(position: int) -> Example:
            epoch, index = divmod(position, size)
            return row(int(order(epoch)[index]) if shuffle else index)

        return Indexed(example_at, None if repeat else size)

    return source


def _rows(sequence: Any) -> tuple[int, Callable[[int], Example]]:
    if isinstance(sequence, Mapping):
        size, row = _columns(tuple(sequence.values()))
        return size, lambda index: dict(zip(sequence, row(index), strict=True))
    if isinstance(sequence, tuple) and sequence and all(getattr(part, "ndim", 0) for part in sequence):
        return _columns(sequence)
    if isinstance(sequence, str) or not hasattr(sequence, "__getitem__"):
        raise DataError(f"Examples needs a list of examples or arrays, got a {type(sequence).__name__}.")
    return len(sequence), sequence.__getitem__


def _columns(columns: tuple[Any, ...]) -> tuple[int, Callable[[int], tuple[Any, ...]]]:
    sizes = [len(column) for column in columns]
    if len(set(sizes)) != 1:
        raise DataError(f"Examples needs arrays with the same number of rows, got {sizes}.")
    columns = tuple(np.asarray(column) if hasattr(column, "shape") else column for column in columns)
    return sizes[0], lambda index: tuple(column[index] for column in columns)
