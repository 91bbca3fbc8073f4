"""The simple recurrent unit, whose loop holds no matrix product."""

import math

import jax
import jax.numpy as jnp

from laminax import ops
from laminax.arguments import require_counts
from laminax.config import configurable
from laminax.layers.base import Layer
from laminax.layers.base.caches import Cursor
from laminax.layers.base.node import Traits
from laminax.layers.core.linear import Affine, require_width
from laminax.layers.initializers import GLOROT_UNIFORM, NEARLY_ZERO
from laminax.layers.recurrent.cells import require_sequences, zero_state
from laminax.ops import recurrence
from laminax.shapes import Sequences, ShapeDtype


@configurable
class SRU(Affine):
    """A recurrence whose gates depend on the input alone (Lei et al. 2018).

        r, f, y = x @ kernel + bias
        c = sigmoid(f) * c + (1 - sigmoid(f)) * y
        output = sigmoid(r) * activation(c) + (1 - sigmoid(r)) * sqrt(3) * x

    >>> SRU(8).output_signature(ShapeDtype((2, 5, 3)))
    ShapeDtype((2, 5, 8), float32)

    For an input of another width than `n_units`, a fourth part of the kernel gives the `x` of the last line.
    """

    traits = Traits("cached")

    def __init__(
        self, n_units: int, activation: Layer | None = None, mode: str = "train", *, name: str | None = None
    ) -> None:
        require_counts("SRU", n_units=n_units)
        super().__init__(GLOROT_UNIFORM, NEARLY_ZERO, True, name or f"SRU_{n_units}")
        self._n_units, self._activation, self._mode = n_units, activation, mode
        self._sublayers_to_print = []

    def init_weights_and_state(self, input_signature: ShapeDtype) -> None:
        width = input_signature.shape[-1]
        n_columns = self._n_units * (3 if width == self._n_units else 4)
        self.weights = self.draw_weights((width, n_columns), (n_columns,))

    def forward(self, x: Sequences) -> Sequences:
        return self._scan(x, self.init_cache(x, None))[0]

    def init_cache(self, x: jax.Array, capacity: int | None) -> jax.Array:
        return zero_state(x, self._n_units)

    def decode(self, x: jax.Array, cache: jax.Array, cursor: Cursor) -> tuple[jax.Array, jax.Array]:
        outputs, memories = self._scan(x, cache)
        so_far = jnp.concatenate([cache[:, None], memories], axis=1)
        return outputs, so_far[jnp.arange(len(x)), cursor.count]

    def _scan(self, x: jax.Array, memory: jax.Array) -> tuple[jax.Array, jax.Array]:
        require_sequences(x)
        require_width(x, len(self.kernel))
        scores = self.add_bias(ops.matmul(x, self.kernel))
        read, keep, candidate, *projected = jnp.split(scores, scores.shape[-1] // self._n_units, axis=-1)
        read, keep = jax.nn.sigmoid(read), jax.nn.sigmoid(keep)

        memories = recurrence.linear_scan(keep, (1 - keep) * candidate, memory)
        activated = self._activation(memories) if self._activation else memories
        return read * activated + (1 - read) * math.sqrt(3) * (projected[0] if projected else x), memories
