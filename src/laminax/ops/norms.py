"""Normalising each vector over its last axis, in float32 at least."""

import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from laminax.ops.products import upcast
from laminax.shapes import Features


def layer_norm(x: Features, scale: Float[Array, " width"], epsilon: float) -> Features:
    """`(x - mean) / sqrt(variance + epsilon) * scale` (Ba et al. 2016)."""
    x = upcast(x)
    return _standardized(x, scale.astype(x.dtype), epsilon)


def rms_norm(x: Features, scale: Float[Array, " width"], epsilon: float) -> Features:
    """`x / sqrt(mean(x²) + epsilon) * scale` (Zhang and Sennrich 2019)."""
    return _unit_rms(upcast(x), epsilon) * scale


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
