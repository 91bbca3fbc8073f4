"""Attention under a mask that travels on the stack."""

import jax
import jax.numpy as jnp

from laminax import ops
from laminax.arguments import require_counts
from laminax.config import configurable
from laminax.errors import ConfigError
from laminax.layers.base import Fn, Layer
from laminax.layers.base.node import Traits
from laminax.layers.combinators import Composite, Parallel
from laminax.layers.core import Dense, Dropout
from laminax.layers.core.linear import JoinedDense
from laminax.layers.core.noise import attention_dropout
from laminax.ops.attention import Mask
from laminax.shapes import Heads, Sequences


def head_width(d_feature: int, n_heads: int) -> int:
    require_counts("Attention", d_feature=d_feature, n_heads=n_heads)
    if d_feature % n_heads:
        raise ConfigError(
            f"Attention needs heads that divide its width, got {n_heads} heads and width {d_feature}."
        )
    return d_feature // n_heads


@configurable
def PaddingMask(pad: int = 0) -> Layer:
    """Token ids `[batch, length]` to a mask `[batch, 1, 1, length]` that is false at padding.

    >>> PaddingMask()(jnp.array([[5, 7, 0]])).tolist()
    [[[[True, True, False]]]]
    """
    traits = Traits("none", pad_id=pad)
    return Fn(f"PaddingMask({pad})", lambda tokens: (tokens != pad)[:, None, None, :], traits=traits)


@configurable
def EncoderDecoderMask() -> Layer:
    """A decoder's input and the encoder's padding mask to a mask `[batch, 1, targets, sources]`."""

    def widen(targets: jax.Array, mask: jax.Array) -> jax.Array:
        n_rows, n_sources = mask.shape[0], mask.shape[-1]
        rows = mask.reshape(n_rows, 1, 1, n_sources).astype(jnp.float32)
        return jnp.broadcast_to(rows, (n_rows, 1, targets.shape[1], n_sources))

    return Fn("EncoderDecoderMask", widen, traits=Traits("none"))


@configurable
class DotProductAttention(Layer):
    """Queries, keys, values and a mask to `softmax(queries @ keys.T / sqrt(width)) @ values`."""

    traits = Traits("masked")

    def __init__(self, dropout: float = 0.0, mode: str = "train") -> None:
        super().__init__(n_in=4, sublayers_to_print=[])
        self.dropout = Dropout(dropout, mode=mode)

    def forward(self, inputs: tuple[Heads, Heads, Heads, Mask]) -> Heads:
        queries, keys, values, mask = inputs
        return ops.attend(queries, keys, values, mask, attention_dropout(self.dropout))


@configurable
class PureAttention(Layer):
    """Multi-head attention with no weights: queries, keys, values, mask to vectors, mask."""

    traits = Traits("masked")

    def __init__(self, n_heads: int = 1, dropout: float = 0.0, mode: str = "train") -> None:
        super().__init__(n_in=4, n_out=2, sublayers_to_print=[])
        self._n_heads, self.dropout = n_heads, Dropout(dropout, mode=mode)

    def forward(self, inputs: tuple[Sequences, Sequences, Sequences, Mask]) -> tuple[Sequences, Mask]:
        *vectors, mask = inputs
        queries, keys, values = (ops.split_heads(x, self._n_heads) for x in vectors)
        return ops.merge_heads(ops.attend(queries, keys, values, mask, attention_dropout(self.dropout))), mask


@configurable
class AttentionQKV(Composite):
    """Multi-head attention with projections: queries, keys, values, mask to vectors, mask."""

    def __init__(
        self,
        d_feature: int,
        n_heads: int = 1,
        dropout: float = 0.0,
        mode: str = "train",
        *,
        name: str | None = None,
    ) -> None:
        head_width(d_feature, n_heads)
        super().__init__(
            Parallel(*(Dense(d_feature, name=part) for part in ("query", "key", "value"))),
            PureAttention(n_heads, dropout, mode),  # vectors, mask
            Dense(d_feature, name="output"),
            name=name,
        )


@configurable
class Attention(Composite):
    """Multi-head self-attention: vectors, mask to vectors, mask.

    >>> from laminax.shapes import ShapeDtype
    >>> Attention(8, n_heads=2).output_signature((ShapeDtype((1, 5, 8)), ShapeDtype((1, 1, 1, 5), bool)))[0]
    ShapeDtype((1, 5, 8), float32)
    """

    def __init__(
        self,
        d_feature: int,
        n_heads: int = 1,
        dropout: float = 0.0,
        mode: str = "train",
        *,
        name: str | None = None,
    ) -> None:
        head_width(d_feature, n_heads)
        super().__init__(
            JoinedDense(*(Dense(d_feature, name=part) for part in ("query", "key", "value"))),
            PureAttention(n_heads, dropout, mode),  # vectors, mask
            Dense(d_feature, name="output"),
            name=name,
        )
