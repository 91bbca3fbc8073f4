"""Attention in which no position sees a later one."""

import functools

import jax
import jax.numpy as jnp

from laminax import ops
from laminax.config import configurable
from laminax.errors import ConfigError
from laminax.layers.attention.masked import head_width
from laminax.layers.attention.positions import RotaryPositionalEncoding
from laminax.layers.base import Fn, Layer
from laminax.layers.base.caches import Cursor
from laminax.layers.base.node import POSITIONWISE, Traits
from laminax.layers.combinators import Branch, Composite, Parallel
from laminax.layers.core import Dense, Dropout
from laminax.layers.core.linear import JoinedDense
from laminax.layers.core.noise import attention_dropout
from laminax.ops import merge_heads, split_heads
from laminax.shapes import Heads, Sequences

Projections = tuple[Sequences, Sequences, Sequences]  # Queries, keys and values.
KeysAndValues = tuple[Heads, Heads]


@configurable
class DotProductCausalAttention(Layer):
    """Queries, keys and values `[batch, length, width]` to vectors; each position sees those up to its own.

    Keys and values narrower than the queries have fewer heads, each shared by a group of query heads. In
    `predict` mode it remembers the keys and values of up to `max_inference_length` positions.
    """

    traits = Traits("cached")

    def __init__(
        self, dropout: float = 0.0, max_inference_length: int = 2048, mode: str = "train", *, n_heads: int = 1
    ) -> None:
        super().__init__(n_in=3, sublayers_to_print=[])
        self.dropout = Dropout(dropout, mode=mode)
        self._max_inference_length, self._mode, self._n_heads = max_inference_length, mode, n_heads

    def forward(self, inputs: Projections) -> Sequences:
        return merge_heads(ops.attend_causally(*self._heads(inputs), attention_dropout(self.dropout)))

    def init_cache(self, inputs: Projections, capacity: int | None) -> KeysAndValues:
        _, *parts = self._heads(inputs)
        capacity = capacity or self._max_inference_length
        keys, values = (jnp.zeros((*x.shape[:-2], capacity, x.shape[-1]), x.dtype) for x in parts)
        return keys, values

    def decode(
        self, inputs: Projections, cache: KeysAndValues, cursor: Cursor
    ) -> tuple[Sequences, KeysAndValues]:
        queries, *new = self._heads(inputs)
        capacity = cache[0].shape[-2]
        cursor.require_room(capacity, "max_inference_length")
        keys, values = (_updated_cache(held, part, cursor) for held, part in zip(cache, new, strict=True))
        dropout = attention_dropout(self.dropout)
        if cursor.is_first:  # The rest of the cache is empty, so there is no need to score it.
            return merge_heads(ops.attend_causally(queries, new[0], new[1], dropout)), (keys, values)
        return merge_heads(ops.attend_to_cache(queries, keys, values, cursor.positions, dropout)), (
            keys,
            values,
        )

    def _heads(self, inputs: Projections) -> tuple[Heads, Heads, Heads]:
        queries, keys, values = inputs
        queries = split_heads(queries, self._n_heads)
        n_kv_heads = keys.shape[-1] // queries.shape[-1]
        return queries, split_heads(keys, n_kv_heads), split_heads(values, n_kv_heads)


def _updated_cache(held: Heads, new: Heads, cursor: Cursor) -> Heads:
    """`held[batch, heads, capacity, width]`, with `new` at the cursor."""
    write = functools.partial(jax.lax.dynamic_update_slice_in_dim, axis=-2)
    return write(held, new, 0) if cursor.is_first else jax.vmap(write)(held, new, cursor.start)


@configurable
class CausalAttention(Composite):
    """Multi-head self-attention over `[batch, length, width]`, in which no position sees a later one.

    >>> from laminax.shapes import ShapeDtype
    >>> CausalAttention(8, n_heads=4, n_kv_heads=2, rotary=True).output_signature(ShapeDtype((1, 5, 8)))
    ShapeDtype((1, 5, 8), float32)

    Fewer `n_kv_heads` give grouped-query attention (Ainslie et al. 2023), and so a smaller decoding cache.
    `rotary` passes the queries and keys through `RotaryPositionalEncoding`.
    """

    def __init__(
        self,
        d_feature: int,
        n_heads: int = 1,
        dropout: float = 0.0,
        max_inference_length: int = 2048,
        *,
        mode: str = "train",
        n_kv_heads: int | None = None,
        rotary: bool = False,
        use_bias: bool = True,
        name: str | None = None,
    ) -> None:
        d_head, n_kv_heads = head_width(d_feature, n_heads), n_heads if n_kv_heads is None else n_kv_heads
        if n_kv_heads < 1 or n_heads % n_kv_heads:
            raise ConfigError(f"n_kv_heads must divide n_heads, got {n_kv_heads} and {n_heads}.")
        widths = {"query": d_feature, "key": d_head * n_kv_heads, "value": d_head * n_kv_heads}
        super().__init__(
            JoinedDense(*(Dense(width, use_bias=use_bias, name=part) for part, width in widths.items())),
            Parallel(*(RotaryPositionalEncoding(d_head, mode=mode) for _ in "qk")) if rotary else None,
            DotProductCausalAttention(dropout, max_inference_length, mode, n_heads=n_heads),
            Dense(d_feature, use_bias=use_bias, name="output"),
            name=name,
        )


@configurable
def SplitIntoHeads(n_heads: int, merged_batch_and_head: bool = True) -> Layer:
    """`[batch, length, heads * width]` to `[batch * heads, length, width]`, or `[batch, heads, ...]`."""

    def split(x: jax.Array) -> jax.Array:
        heads = split_heads(x, n_heads)
        return heads.reshape(-1, *heads.shape[-2:]) if merged_batch_and_head else heads

    return Fn("SplitIntoHeads", split, traits=POSITIONWISE)


@configurable
def MergeHeads(n_heads: int, merged_batch_and_head: bool = True) -> Layer:
    """The inverse of `SplitIntoHeads`."""
    return Fn("MergeHeads", lambda x: merge_heads(x.reshape(-1, n_heads, *x.shape[-2:])), traits=POSITIONWISE)


@configurable
class ConfigurableAttention(Composite):
    """Multi-head self-attention from your own projections, and your own layer over queries, keys, values."""

    def __init__(
        self,
        q_layer: Layer,
        k_layer: Layer,
        v_layer: Layer,
        final_layer: Layer,
        qkv_attention_layer: Layer,
        n_heads: int = 1,
        *,
        name: str | None = None,
    ) -> None:
        super().__init__(
            Branch(*([projection, SplitIntoHeads(n_heads)] for projection in (q_layer, k_layer, v_layer))),
            qkv_attention_layer,
            MergeHeads(n_heads),
            final_layer,
            name=name,
        )
