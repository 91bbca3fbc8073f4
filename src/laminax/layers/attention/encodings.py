"""Position encodings that need no table as long as the sequence."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from laminax import ops, shapes
from laminax.arguments import require_counts
from laminax.config import configurable
from laminax.errors import ConfigError, LayerError
from laminax.fastmath import random
from laminax.layers.attention.positions import PositionReader
from laminax.layers.base.calls import can_fuse
from laminax.layers.core import Dropout
from laminax.layers.initializers import Initializer, RandomNormalInitializer
from laminax.shapes import Positions, Sequences

_STANDARD_NORMAL = RandomNormalInitializer(1.0)


@configurable
class SinCosPositionalEncoding(PositionReader):
    """Adds the sines, then the cosines, of `position / 10000 ** (2 * i / width)`. It has no weights.

    >>> SinCosPositionalEncoding(mode="eval")(jnp.zeros((1, 1, 4))).tolist()
    [[[0.0, 0.0, 1.0, 1.0]]]

    In training a batch starts at a random position below `add_offset`, except for one in
    `start_from_zero_one_in`, so that the model meets positions beyond the length that it trains on.
    """

    def __init__(
        self,
        add_offset: int = 2048,
        dropout: float = 0.0,
        dropout_broadcast_dims: Sequence[int] = (-2,),
        start_from_zero_one_in: int = 2,
        mode: str = "train",
    ) -> None:
        require_counts("SinCosPositionalEncoding", start_from_zero_one_in=start_from_zero_one_in)
        super().__init__()
        self._add_offset, self._one_in, self._mode = add_offset, start_from_zero_one_in, mode
        self.dropout = Dropout(dropout, dropout_broadcast_dims, mode) if dropout else None

    def at(self, x: Sequences, positions: Positions) -> Sequences:
        if self.mode == "train" and self._add_offset:
            offset, lot = jax.random.randint(self.rng, (2,), 0, np.array([self._add_offset, self._one_in]))
            positions += jnp.where(lot == 0, 0, offset)
        width = x.shape[-1]
        angles = positions[..., None] * 10000 ** (-np.arange(0, width, 2) / width)
        vectors = jnp.concat([jnp.sin(angles), jnp.cos(angles)], axis=-1)[..., :width]
        return x + (self.dropout(vectors) if self.dropout else vectors)


@configurable
class AxialPositionalEncoding(PositionReader):
    """Lays the positions out on a grid, row by row, and adds one trained vector per axis, side by side.

    >>> layer = AxialPositionalEncoding(shape=(64, 64), d_embs=(2, 6))
    >>> layer.weights_and_state_signature(shapes.ShapeDtype((1, 4096, 8)))[0]
    (ShapeDtype((1, 64, 1, 2), float32), ShapeDtype((1, 1, 64, 6), float32))

    The input is `[batch, *shape, width]`, or `[batch, length, width]` with any length that the grid holds.
    `dropout_broadcast_dims` are axes of the former.
    """

    traits = PositionReader.traits
    _limit_name = "the size of its grid"

    def __init__(
        self,
        shape: Sequence[int] = (64, 64, 3),
        d_embs: Sequence[int] = (384, 384, 256),
        kernel_initializer: Initializer = _STANDARD_NORMAL,
        dropout: float = 0.0,
        dropout_broadcast_dims: Sequence[int] = (),
        mode: str = "train",
        *,
        name: str | None = None,
    ) -> None:
        if not shape or len(shape) != len(d_embs) or min(*shape, *d_embs) < 1:
            raise ConfigError(
                f"Axial positions need a positive size and width for each axis, got sizes {list(shape)} and "
                f"widths {list(d_embs)}."
            )
        super().__init__(name=name)
        self._shape, self._d_embs, self.max_len = tuple(shape), tuple(d_embs), math.prod(shape)
        self._kernel_initializer, self._mode = kernel_initializer, mode
        self.weight_names = tuple(f"axis_{axis}" for axis in range(len(shape)))
        self.dropout = Dropout(dropout, dropout_broadcast_dims, mode) if dropout else None

    def init_weights_and_state(self, input_signature: shapes.ShapeDtype) -> None:
        def table(axis: int, width: int) -> jax.Array:
            sizes = [size if other == axis else 1 for other, size in enumerate(self._shape)]
            return self._kernel_initializer((1, *sizes, width), random.derive(self.rng, axis))

        self.weights = tuple(table(axis, width) for axis, width in enumerate(self._d_embs))

    def forward(self, x: jax.Array) -> jax.Array:
        if x.ndim != 3 and x.shape[1:-1] != self._shape:
            raise LayerError(f"needs sequences, or grids of {list(self._shape)}; got {shapes.describe(x)}.")
        return super().forward(x.reshape(x.shape[0], -1, x.shape[-1])).reshape(x.shape)

    def at(self, x: Sequences, positions: Positions) -> Sequences:
        if x.shape[-1] != sum(self._d_embs):
            raise LayerError(f"needs d_embs that sum to the width, {x.shape[-1]}; got {list(self._d_embs)}.")
        places = zip(self.weights, jnp.unravel_index(positions, self._shape), strict=True)
        vectors = jnp.concat([table.reshape(-1, table.shape[-1])[at] for table, at in places], axis=-1)
        if self.dropout and (not can_fuse(self.dropout, Dropout) or self.dropout.is_active):
            scales = self.dropout(jnp.ones((x.shape[0], *self._shape, x.shape[-1]), vectors.dtype))
            vectors *= scales.reshape(x.shape[0], -1, x.shape[-1])[:, : x.shape[1]]
        return x + vectors


@configurable
class Rotate(PositionReader):
    """`RotaryPositionalEncoding` with one head as wide as the input.

    >>> Rotate()(jnp.array([[[1.0, 0.0], [1.0, 0.0]]]))[0, 1].tolist()  # cos 1, sin 1
    [0.5403..., 0.8414...]
    """

    def __init__(self, *, mode: str = "train") -> None:
        super().__init__()
        self._mode = mode

    def at(self, x: Sequences, positions: Positions) -> Sequences:
        if x.shape[-1] % 2:
            raise LayerError(f"rotates pairs of features, so it needs an even width; got {x.shape[-1]}.")
        return ops.apply_rotary(x, positions, x.shape[-1])
