"""Scaled dot-product attention on arrays (Vaswani et al. 2017)."""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from laminax.errors import LayerError
from laminax.layers import precision
from laminax.layers.attention.blockwise import HIDDEN, TILE, attend_blockwise
from laminax.layers.base import policy
from laminax.layers.core import Dropout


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
    scores = precision.widened(scores.reshape(*batch, n_queries, keys.shape[-2]))
    if bias is not None:
        scores += bias
    if mask is not None:
        scores += jnp.where(mask, 0, HIDDEN)  # Unlike a select, a sum costs nothing in the backward pass.
    shares = jnp.exp(scores - jax.lax.stop_gradient(scores.max(axis=-1, keepdims=True)))
    attended = precision.contract(
        "...qk,...kd->...qd", grouped(dropout(shares) if dropout else shares), values
    )
    # Dividing last touches `width` numbers a query, not one for each key; and so does its gradient.
    return attended.reshape(*batch, n_queries, values.shape[-1]) / shares.sum(axis=-1, keepdims=True)


def attend_causally(
    queries: jax.Array, keys: jax.Array, values: jax.Array, dropout: Dropout | None = None
) -> jax.Array:
    """`attend`, with each position seeing itself and those before it."""
    length, width = queries.shape[-2:]
    dropout = dropout if dropout and dropout.is_active else None
    if dropout is None and _suits_cudnn(queries, values):
        return _attend_by_cudnn(queries, keys, values)
    if not isinstance(length, int) or length <= TILE:  # An export's length is free.
        return attend(queries, keys, values, jnp.arange(length) <= jnp.arange(length)[:, None], dropout)
    keys, values = (jnp.repeat(x, queries.shape[-3] // x.shape[-3], axis=-3) for x in (keys, values))
    return attend_blockwise(queries * width**-0.5, keys, values, dropout.noise() if dropout else None)


def _suits_cudnn(queries: jax.Array, values: jax.Array) -> bool:
    """JAX has no fallback from cuDNN: whatever its kernel cannot take is an error."""
    if jax.default_backend() != "gpu" or policy.current().precision != "bfloat16":
        return False
    # AMD's cards give a name here, such as "gfx942".
    generation = str(getattr(jax.local_devices()[0], "compute_capability", "")).partition(".")[0]
    length, width = queries.shape[-2:]
    return (
        generation.isdigit()
        and int(generation) >= 8
        and queries.ndim == 4
        and isinstance(length, int)
        and length > 1  # cuDNN has no gradient for a lone position.
        and width == values.shape[-1]
        and width % 8 == 0
        and width <= 128
    )


def _attend_by_cudnn(queries: jax.Array, keys: jax.Array, values: jax.Array) -> jax.Array:
    query, key, value = (x.swapaxes(1, 2).astype(jnp.bfloat16) for x in (queries, keys, values))
    attended = jax.nn.dot_product_attention(query, key, value, is_causal=True, implementation="cudnn")
    return attended.swapaxes(1, 2).astype(queries.dtype)
