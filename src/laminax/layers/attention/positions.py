"""Layers that tell a model where in its sequence each vector stands."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from laminax import ops
from laminax.arguments import require_counts
from laminax.config import configurable
from laminax.errors import ConfigError, LayerError
from laminax.fastmath import random
from laminax.layers.base import Layer
from laminax.layers.base.caches import Cursor
from laminax.layers.base.node import Traits
from laminax.layers.core import Dropout
from laminax.layers.core.linear import stored_as
from laminax.layers.initializers import GLOROT_UNIFORM
from laminax.shapes import Positions, Sequences, ShapeDtype


@configurable
class ShiftRight(Layer):
    """Delays axis 1 by `n_positions`, with `start_id` in front, so that earlier tokens predict each one.

    >>> ShiftRight()(jnp.array([[5, 6, 7]])).tolist()
    [[0, 5, 6]]

    In `predict` mode it does nothing: the caller feeds the start token, then each one that it has drawn.
    """

    def __init__(self, n_positions: int = 1, mode: str = "train", *, start_id: int = 0) -> None:
        self.n_positions, self._mode, self.start_id = n_positions, mode, start_id
        super().__init__()

    @property
    def traits(self) -> Traits:  # type: ignore[override]
        return Traits("cached", shift=self.n_positions, start_id=self.start_id)

    @property
    def _kind(self) -> str:
        return f"ShiftRight({self.n_positions})"

    def forward(self, x: jax.Array) -> jax.Array:
        if self.mode == "predict":
            return x
        widths = [(0, 0), (self.n_positions, 0)] + [(0, 0)] * (x.ndim - 2)
        return jnp.pad(x, widths, constant_values=self.start_id)[:, : x.shape[1]]


def sinusoids(n_positions: int, width: int) -> np.ndarray:
    """`sin(position / 10000 ** (2 * i / width))` in column `2 * i`, and its cosine in the next."""
    angles = np.arange(n_positions)[:, None] / 10000 ** (np.arange(0, width, 2) / width)
    return (
        np.stack([np.sin(angles), np.cos(angles)], -1).reshape(n_positions, -1)[:, :width].astype(np.float32)
    )


@configurable
class PositionalEncoding(Layer):
    """Adds a trained vector for each position of `[batch, length, width]`. They start as sinusoids.

    With `d_feature`, the table has that width and is projected to the input's. In training, with
    probability `1 - start_from_zero_prob`, a batch starts at a random position below `max_offset_to_add`.
    """

    traits = Traits("cached")

    def __init__(
        self,
        max_len: int = 2048,
        dropout: float = 0.0,
        dropout_broadcast_dims: Sequence[int] = (-2,),
        use_bfloat16: bool = False,
        start_from_zero_prob: float = 1.0,
        max_offset_to_add: int = 0,
        d_feature: int | None = None,
        mode: str = "train",
        *,
        name: str | None = None,
    ) -> None:
        require_counts("PositionalEncoding", max_len=max_len)
        super().__init__(name=name)
        self.max_len, self._d_feature, self._use_bfloat16, self._mode = max_len, d_feature, use_bfloat16, mode
        self._start_from_zero_prob, self._max_offset = start_from_zero_prob, max_offset_to_add
        self.weight_names = ("table",) if d_feature is None else ("table", "projection")
        # With no dropout it has no sublayer, and its weights are the bare table.
        self.dropout = Dropout(dropout, (0, *dropout_broadcast_dims), mode) if dropout else None

    def init_weights_and_state(self, input_signature: ShapeDtype) -> None:
        width = input_signature.shape[-1]
        weights: Any = sinusoids(self.max_len, self._d_feature or width)
        if self._d_feature:
            weights = weights, GLOROT_UNIFORM((self._d_feature, width), self.rng)
        self.weights = stored_as(weights, self._use_bfloat16)

    def forward(self, x: jax.Array) -> jax.Array:
        length, max_len = x.shape[1], len(self._table)
        if length > max_len:
            raise LayerError(
                f"got a sequence of {length} positions, but max_len is {max_len}.",
                "Raise max_len, or shorten the sequences.",
            )
        if self.mode != "train" or self._start_from_zero_prob >= 1:
            return self._add(x, self._table[None, :length])
        offset = jax.random.randint(self.rng, (), 0, min(self._max_offset, max_len - length + 1))
        offset *= jax.random.uniform(random.derive(self.rng, 1)) >= self._start_from_zero_prob
        return self._add(x, jax.lax.dynamic_slice_in_dim(self._table, offset, length)[None])

    def init_cache(self, x: jax.Array, capacity: int | None) -> tuple[()]:
        return ()

    def decode(self, x: jax.Array, cache: tuple[()], cursor: Cursor) -> tuple[jax.Array, tuple[()]]:
        cursor.require_room(len(self._table), "max_len")
        return self._add(x, jnp.take(self._table, cursor.positions, axis=0)), cache

    @property
    def _table(self) -> jax.Array:
        return self.weights[0] if self._d_feature else self.weights

    def _add(self, x: jax.Array, vectors: jax.Array) -> jax.Array:
        if self._d_feature:
            vectors = ops.matmul(vectors, self.weights[1])
        return x + (self.dropout(vectors) if self.dropout else vectors)


class PositionReader(Layer):
    """A layer that remembers nothing while decoding but where it is. A subclass defines `at`."""

    traits = Traits("cached")
    max_len: int | None = None
    _limit_name = "max_len"

    def at(self, x: Sequences, positions: Positions) -> Any:
        """The outputs for vectors `[batch, length, width]` that stand at `positions`."""
        raise NotImplementedError

    def forward(self, x: jax.Array) -> Any:
        if self.max_len and x.shape[1] > self.max_len:
            raise LayerError(f"got {x.shape[1]} positions, but {self._limit_name} is {self.max_len}.")
        return self.at(x, jnp.arange(x.shape[1])[None])

    def init_cache(self, x: jax.Array, capacity: int | None) -> tuple[()]:
        return ()

    def decode(self, x: jax.Array, cache: tuple[()], cursor: Cursor) -> tuple[Any, tuple[()]]:
        if self.max_len:
            cursor.require_room(self.max_len, self._limit_name)
        return self.at(x, cursor.positions), cache


@configurable
class RotaryPositionalEncoding(PositionReader):
    """Turns pairs of features by angles that grow with position, so that scores depend on distance alone.

    Apply it to queries and to keys, `[batch, length, heads * d_head]`. In each head, feature `i` pairs with
    `i + d_head / 2` and turns by `position / base ** (2 * i / d_head)` (Su et al. 2021).
    """

    def __init__(self, d_head: int, *, base: float = 10000.0, mode: str = "train") -> None:
        if d_head % 2:
            raise ConfigError(
                f"Rotary positions turn pairs of features, so d_head must be even; got {d_head}."
            )
        super().__init__()
        self._d_head, self._base, self._mode = d_head, base, mode

    def at(self, x: Sequences, positions: Positions) -> Sequences:
        return ops.apply_rotary(x, positions, self._d_head, self._base)
