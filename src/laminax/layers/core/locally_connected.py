"""A convolution whose kernel differs from position to position."""

import jax
import jax.numpy as jnp

from laminax.config import configurable
from laminax.errors import ConfigError, LayerError
from laminax.layers import precision
from laminax.layers.core.linear import Affine, require_positive
from laminax.layers.initializers import GLOROT_UNIFORM, NEARLY_ZERO, Initializer
from laminax.shapes import ShapeDtype


@configurable
class LocallyConnected1d(Affine):
    """Like a convolution over `[batch, length, width]`, but each position has a kernel of its own.

    `padding` is "VALID", "SAME" (zeros) or "WRAP" (the sequence is a ring).
    """

    def __init__(
        self,
        filters: int,
        kernel_size: int,
        kernel_initializer: Initializer = GLOROT_UNIFORM,
        bias_initializer: Initializer = NEARLY_ZERO,
        use_bias: bool = True,
        padding: str = "VALID",
        name: str | None = None,
    ) -> None:
        require_positive("LocallyConnected1d", filters=filters, kernel_size=kernel_size)
        if padding not in ("VALID", "SAME", "WRAP"):
            raise ConfigError(f'padding is "VALID", "SAME" or "WRAP", got "{padding}".')
        name = name or f"LocallyConnected1d_{filters}_{kernel_size}"
        super().__init__(kernel_initializer, bias_initializer, use_bias, name)
        self._filters, self._kernel_size, self._padding = filters, kernel_size, padding

    def init_weights_and_state(self, input_signature: ShapeDtype) -> None:
        length, width = input_signature.shape[-2:]
        if self._padding == "VALID":
            length -= self._kernel_size - 1
        if length < 1:
            raise LayerError(f"needs at least {self._kernel_size} positions.")
        self.weights = self.draw_weights(
            (length, self._kernel_size, width, self._filters), (length, self._filters)
        )

    def forward(self, x: jax.Array) -> jax.Array:
        size = self._kernel_size
        if self._padding != "VALID":
            widths = [(0, 0)] * (x.ndim - 2) + [((size - 1) // 2, size // 2), (0, 0)]
            x = jnp.pad(x, widths, mode="wrap" if self._padding == "WRAP" else "constant")
        length = x.shape[-2] - size + 1
        windows = jnp.stack([x[..., offset : offset + length, :] for offset in range(size)], axis=-2)
        rows = windows.reshape(-1, *windows.shape[-3:])
        y = precision.contract("blki,lkio->blo", rows, self.kernel)
        return self.add_bias(y.reshape(*x.shape[:-2], length, self._filters))
