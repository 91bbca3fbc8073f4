"""A convolution whose kernel differs from position to position."""

import functools

import jax
import jax.numpy as jnp

from laminax.arguments import require_counts
from laminax.config import configurable
from laminax.errors import ConfigError, LayerError
from laminax.fastmath import random
from laminax.layers import precision
from laminax.layers.core.linear import Affine
from laminax.layers.initializers import GLOROT_UNIFORM, NEARLY_ZERO, Initializer
from laminax.shapes import ShapeDtype


@configurable
class LocallyConnected1d(Affine):
    """Like a convolution over `[batch, length, width]`, but each input position has a kernel of its own.

    >>> LocallyConnected1d(8, 3).weights_and_state_signature(ShapeDtype((2, 10, 4)))[0]
    (ShapeDtype((10, 3, 4, 8), float32), ShapeDtype((8, 8), float32))

    `padding` is "VALID", "SAME" (zeros) or "WRAP" (the sequence is a ring). The initializer draws each
    position's kernel on its own, so its fans count the window and not the length.
    """

    def __init__(
        self,
        filters: int,
        kernel_size: int,
        kernel_initializer: Initializer = GLOROT_UNIFORM,
        bias_initializer: Initializer = NEARLY_ZERO,
        use_bias: bool = True,
        padding: str = "VALID",
        *,
        name: str | None = None,
    ) -> None:
        require_counts("LocallyConnected1d", filters=filters, kernel_size=kernel_size)
        if padding not in ("VALID", "SAME", "WRAP"):
            raise ConfigError(f'padding is "VALID", "SAME" or "WRAP", got "{padding}".')
        name = name or f"LocallyConnected1d_{filters}_{kernel_size}"
        super().__init__(
            functools.partial(_by_position, kernel_initializer), bias_initializer, use_bias, name
        )
        self._filters, self._kernel_size, self._padding = filters, kernel_size, padding

    def init_weights_and_state(self, input_signature: ShapeDtype) -> None:
        length, width = input_signature.shape[-2:]
        n_outputs = length - self._kernel_size + 1 if self._padding == "VALID" else length
        if n_outputs < 1:
            raise LayerError(f"needs at least {self._kernel_size} positions.")
        self.weights = self.draw_weights(
            (length, self._kernel_size, width, self._filters), (n_outputs, self._filters)
        )

    def forward(self, x: jax.Array) -> jax.Array:
        length, size, width, _ = self.kernel.shape
        if x.shape[-2:] != (length, width):
            raise LayerError(
                f"has weights for {length} positions of width {width}, got {list(x.shape[-2:])}."
            )
        # What each position sends to each of the outputs that see it.
        sent = precision.contract("bli,lkio->blko", x.reshape(-1, length, width), self.kernel)
        if self._padding == "VALID":
            sent = sent[:, :, ::-1]  # Trax's checkpoints hold an unpadded window backwards.
        else:
            widths = (0, 0), (size // 2, (size - 1) // 2), (0, 0), (0, 0)
            sent = jnp.pad(sent, widths, mode="wrap" if self._padding == "WRAP" else "constant")
        n_outputs = sent.shape[1] - size + 1
        y = functools.reduce(jnp.add, [sent[:, cell : cell + n_outputs, cell] for cell in range(size)])
        return self.add_bias(y.reshape(*x.shape[:-2], n_outputs, self._filters))


def _by_position(initializer: Initializer, shape: tuple[int, ...], rng: jax.Array) -> jax.Array:
    return jnp.stack([initializer(shape[1:], random.derive(rng, position)) for position in range(shape[0])])
