"""Scaled dot-product attention (Vaswani et al. 2017), and the choice of kernel for it."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from laminax.errors import LayerError
from laminax.fastmath import random
from laminax.ops import blockwise, policy
from laminax.ops.products import contract, upcast
from laminax.shapes import Features, Heads, Positions, Sequences


class DropoutNoise(NamedTuple):
    """Plain dropout as data, which a kernel can apply wherever that is cheapest."""

    key: jax.Array
    rate: Any


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class SegmentMask:
    """The mask of packed rows: a query sees the keys of its own segment."""

    of_queries: Int[Array, "batch length"]
    of_keys: Int[Array, "batch length"]


Mask: TypeAlias = Bool[Array, "*#batch #heads #queries keys"] | SegmentMask
Scores: TypeAlias = Float[Array, "*#batch #heads #queries keys"]
# A function is given all the attention weights at once, which rules out the kernels that never hold them.
WeightDropout: TypeAlias = DropoutNoise | Callable[[Scores], Scores] | None


def dropout(x: jax.Array, key: jax.Array, rate: Any, shared_axes: Sequence[int] = ()) -> jax.Array:
    """Zeroes each value with probability `rate`, and scales the rest by `1 / (1 - rate)`."""
    shared = {axis % x.ndim for axis in shared_axes}
    shape = tuple(1 if axis in shared else size for axis, size in enumerate(x.shape))
    scaled = (x * (1 / (1 - rate))).astype(jnp.result_type(x, 1.0))
    return jnp.where(random.keep_mask(key, shape, rate), scaled, 0)


def split_heads(x: Features, n_heads: int) -> Heads:
    """`[..., length, heads * width]` to `[..., heads, length, width]`."""
    if x.shape[-1] % n_heads:
        raise LayerError(f"cannot split a width of {x.shape[-1]} into {n_heads} heads.")
    return x.reshape(*x.shape[:-1], n_heads, x.shape[-1] // n_heads).swapaxes(-2, -3)


def merge_heads(x: Heads) -> Features:
    """`[..., heads, length, width]` to `[..., length, heads * width]`."""
    *batch, n_heads, length, width = x.shape
    return x.swapaxes(-2, -3).reshape(*batch, length, n_heads * width)


def apply_rotary(x: Sequences, positions: Positions, d_head: int, base: float = 10000.0) -> Sequences:
    """In each head, rotates features `i` and `i + d_head / 2` by `position / base ** (2 * i / d_head)`."""
    if x.shape[-1] % d_head:
        raise LayerError(f"cannot split a width of {x.shape[-1]} into heads of {d_head}.")
    angles = positions[..., None, None] * base ** (-np.arange(0, d_head, 2) / d_head)
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    first, second = jnp.split(x.reshape(*x.shape[:-1], -1, d_head), 2, axis=-1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], -1).reshape(x.shape)


def attend(
    queries: Heads, keys: Heads, values: Heads, mask: Mask | None = None, weight_dropout: WeightDropout = None
) -> Heads:
    """`softmax(queries @ keys.T / sqrt(width)) @ values`. A query sees the keys where the mask is true.

    With fewer heads of keys and values, each serves a group of query heads.

    >>> x = jnp.array([[[1.0], [3.0]]])
    >>> attend(0 * x, x, x).tolist()
    [[[2.0], [2.0]]]
    """
    if isinstance(mask, SegmentMask):
        mask = mask.of_queries[:, None, :, None] == mask.of_keys[:, None, None, :]
    # Unlike a select, a sum costs nothing in the backward pass.
    bias = None if mask is None else jnp.where(mask, 0, blockwise.MASKED_SCORE)
    return attend_with_log_totals(queries, keys, values, bias, weight_dropout)[0]


def attend_with_log_totals(
    queries: Heads, keys: Heads, values: Heads, bias: Scores | None, weight_dropout: WeightDropout = None
) -> tuple[Heads, Float[Array, "*batch heads length"]]:
    """`attend` with a bias added to the scores. It also gives the log of each softmax's divisor."""
    *batch, n_queries, width = queries.shape

    def grouped(x: jax.Array) -> jax.Array:
        n_groups = batch[-1] // keys.shape[-3] if batch else 1
        return x.reshape(*keys.shape[:-2], n_groups * n_queries, x.shape[-1])

    scores = contract("...qd,...kd->...qk", grouped(queries * width**-0.5), keys)
    scores = upcast(scores.reshape(*batch, n_queries, keys.shape[-2]))
    if bias is not None:
        scores += bias
    peaks = jax.lax.stop_gradient(scores.max(axis=-1, keepdims=True))
    weights = jnp.exp(scores - peaks)
    totals = weights.sum(axis=-1, keepdims=True)
    if callable(weight_dropout):
        weights = weight_dropout(weights / totals)
    elif weight_dropout:
        weights = dropout(weights, *weight_dropout)
    attended = contract("...qk,...kd->...qd", grouped(weights), values)
    attended = attended.reshape(*batch, n_queries, values.shape[-1])
    # Dividing last touches `width` numbers a query, not one for each key; and so does its gradient.
    return attended if callable(weight_dropout) else attended / totals, (peaks + jnp.log(totals))[..., 0]


def attend_causally(
    queries: Heads, keys: Heads, values: Heads, weight_dropout: WeightDropout = None
) -> Heads:
    """`attend`, with each position seeing itself and those before it."""
    length, width = queries.shape[-2:]
    is_plain = policy.current().is_plain
    if weight_dropout is None and not is_plain and _suits_cudnn(queries, values):
        return _attend_by_cudnn(queries, keys, values)
    # An export's length is symbolic.
    if is_plain or callable(weight_dropout) or not isinstance(length, int) or length <= blockwise.TILE:
        is_visible = jnp.arange(length) <= jnp.arange(length)[:, None]
        return attend(queries, keys, values, is_visible, weight_dropout)
    keys, values = (jnp.repeat(x, queries.shape[-3] // x.shape[-3], axis=-3) for x in (keys, values))
    return blockwise.attend_blockwise(queries * width**-0.5, keys, values, weight_dropout)


def attend_to_cache(
    queries: Heads, keys: Heads, values: Heads, positions: Positions, weight_dropout: WeightDropout = None
) -> Heads:
    """Each query sees the cached keys and values up to its own position."""
    if weight_dropout is None:
        return _attend_to_used_part(queries, keys, values, positions)
    return attend(queries, keys, values, _up_to(positions, keys.shape[-2]), weight_dropout)


def _up_to(positions: Positions, n_keys: int) -> Mask:
    return jnp.arange(n_keys) <= positions[:, None, :, None]


@jax.jit  # So that uncompiled calls do not compile the `cond` afresh each time.
def _attend_to_used_part(queries: Heads, keys: Heads, values: Heads, positions: Positions) -> Heads:
    def over(length: int) -> Heads:
        return attend(queries, keys[..., :length, :], values[..., :length, :], _up_to(positions, length))

    # On a CPU a slice is a copy, which pays only while the cache is nearly empty. The `cond` also stops XLA
    # from fusing the cache's update into the products, for which it would copy the whole cache at each step.
    capacity = keys.shape[-2]
    few = max(capacity // 8, 1)
    return jax.lax.cond(positions.max() < few, lambda: over(few), lambda: over(capacity))


def _suits_cudnn(queries: Heads, values: Heads) -> bool:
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


def _attend_by_cudnn(queries: Heads, keys: Heads, values: Heads) -> Heads:
    query, key, value = (x.swapaxes(1, 2).astype(jnp.bfloat16) for x in (queries, keys, values))
    attended = jax.nn.dot_product_attention(query, key, value, is_causal=True, implementation="cudnn")
    return attended.swapaxes(1, 2).astype(queries.dtype)
