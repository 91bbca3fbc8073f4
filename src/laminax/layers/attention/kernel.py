"""Scaled dot-product attention on arrays (Vaswani et al. 2017)."""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from laminax.errors import LayerError
from laminax.layers import precision

_HIDDEN = -1e9  # Finite, so that a row with nothing to see averages the values instead of giving NaN.


def split_heads(x: jax.Array, n_heads: int) -> jax.Array:
    """`[..., length, heads * width]` to `[..., heads, length, width]`."""
    if x.shape[-1] % n_heads:
        raise LayerError(f"cannot split a width of {x.shape[-1]} into {n_heads} heads.")
    return x.reshape(*x.shape[:-1], n_heads, x.shape[-1] // n_heads).swapaxes(-2, -3)


def merge_heads(x: jax.Array) -> jax.Array:
    """`[..., heads, length, width]` to `[..., length, heads * width]`."""
    *batch, n_heads, length, width = x.shape
    return x.swapaxes(-2, -3).reshape(*batch, length, n_heads * width)


def attend(
    queries: jax.Array,
    keys: jax.Array,
    values: jax.Array,
    mask: jax.Array | None = None,
    dropout: Callable[[jax.Array], jax.Array] | None = None,
    bias: jax.Array | None = None,
) -> jax.Array:
    """`softmax(queries @ keys.T / sqrt(width) + bias) @ values`, on `[..., heads, length, width]`.

    `mask` and `bias` broadcast to `[..., heads, queries, keys]`; a query sees where the mask is true. With
    fewer heads of keys and values, each serves a group of query heads.
    """
    *batch, n_queries, width = queries.shape

    def grouped(x: jax.Array) -> jax.Array:
        n_groups = batch[-1] // keys.shape[-3] if batch else 1
        return x.reshape(*keys.shape[:-2], n_groups * n_queries, x.shape[-1])

    scores = precision.contract("...qd,...kd->...qk", grouped(queries * width**-0.5), keys)
    scores = scores.reshape(*batch, n_queries, keys.shape[-2]).astype(
        jnp.promote_types(scores.dtype, jnp.float32)
    )
    if bias is not None:
        scores += bias
    if mask is not None:
        scores = jnp.where(mask, scores, _HIDDEN)
    probabilities = jax.nn.softmax(scores)
    if dropout:
        probabilities = dropout(probabilities)
    attended = precision.contract("...qk,...kd->...qd", grouped(probabilities), values)
    return attended.reshape(*batch, n_queries, values.shape[-1])


def attend_causally(
    queries: jax.Array,
    keys: jax.Array,
    values: jax.Array,
    dropout: Callable[[jax.Array], jax.Array] | None = None,
) -> jax.Array:
    """`attend`, with each position seeing itself and those before it."""
    return attend(queries, keys, values, jnp.tri(queries.shape[-2], dtype=bool), dropout)
