"""Layers that normalise each vector on its own."""

import functools

import jax
import jax.numpy as jnp

from laminax.config import configurable
from laminax.layers import precision
from laminax.layers.base import Layer
from laminax.layers.initializers import filled
from laminax.shapes import ShapeDtype


@configurable
class LayerNorm(Layer):
    """`(x - mean) / sqrt(variance + epsilon) * scale + bias`, over the last axis (Ba et al. 2016).

    With `center=False` it computes `RMSNorm`, but keeps an unused bias, as Trax's checkpoints do.
    """

    weight_names = ("scale", "bias")

    def __init__(self, center: bool = True, epsilon: float = 1e-6, *, name: str | None = None) -> None:
        super().__init__(name=name)
        self._center, self._epsilon = center, epsilon

    def init_weights_and_state(self, input_signature: ShapeDtype) -> None:
        self.weights = filled(input_signature.shape[-1:], 1), filled(input_signature.shape[-1:], 0)

    def forward(self, x: jax.Array) -> jax.Array:
        scale, bias = self.weights
        x = precision.widened(x)
        if not self._center:
            return _unit_rms(x, self._epsilon) * scale
        return _standardized(x, scale.astype(x.dtype), self._epsilon) + bias


@configurable
class RMSNorm(Layer):
    """`x / sqrt(mean(x²) + epsilon) * scale`, over the last axis (Zhang and Sennrich 2019)."""

    weight_names = ("scale",)

    def __init__(self, *, epsilon: float = 1e-6, name: str | None = None) -> None:
        super().__init__(name=name)
        self._epsilon = epsilon

    def init_weights_and_state(self, input_signature: ShapeDtype) -> None:
        self.weights = filled(input_signature.shape[-1:], 1)

    def forward(self, x: jax.Array) -> jax.Array:
        return _unit_rms(precision.widened(x), self._epsilon) * self.weights


def _unit_rms(x: jax.Array, epsilon: float) -> jax.Array:
    return x * jax.lax.rsqrt(jnp.mean(x * x, axis=-1, keepdims=True) + epsilon)


@functools.partial(jax.custom_jvp, nondiff_argnums=(2,))
def _standardized(x: jax.Array, scale: jax.Array, epsilon: float) -> jax.Array:
    return _unit_rms(x - x.mean(axis=-1, keepdims=True), epsilon) * scale


@_standardized.defjvp
def _standardized_jvp(
    epsilon: float, primals: tuple[jax.Array, ...], tangents: tuple[jax.Array, ...]
) -> tuple[jax.Array, jax.Array]:
    """The closed form, which needs fewer passes and less memory than the one that JAX derives."""
    (x, scale), (x_change, scale_change) = primals, tangents
    centered = x - x.mean(axis=-1, keepdims=True)
    gain = jax.lax.rsqrt(jnp.mean(centered * centered, axis=-1, keepdims=True) + epsilon)
    unit, step = centered * gain, x_change * gain

    def minus_mean(values: jax.Array) -> jax.Array:
        # An outer product's gradient is a matrix times a vector, with no broadcast copy of `scale`.
        return jnp.tensordot(values.mean(axis=-1), -scale, axes=0, precision="highest")

    return unit * scale, step * scale + minus_mean(step) + unit * (scale_change + minus_mean(step * unit))
