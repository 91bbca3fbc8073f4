"""Layers that multiply by, or look up, a trained array."""

import itertools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from laminax.arguments import require_counts
from laminax.config import configurable
from laminax.errors import LayerError
from laminax.fastmath import random
from laminax.layers import precision
from laminax.layers.base import Layer, blame, id_checks
from laminax.layers.combinators.stack import Combinator
from laminax.layers.initializers import GLOROT_UNIFORM, NEARLY_ZERO, Initializer, ScaledInitializer, filled
from laminax.shapes import ShapeDtype

_UNIT_LENGTH_ROWS = ScaledInitializer(-1, -2, 1.0, "fan_out", "uniform")


def stored_as(weights: Any, use_bfloat16: bool) -> Any:
    return jax.tree.map(lambda weight: weight.astype(jnp.bfloat16), weights) if use_bfloat16 else weights


class Affine(Layer):
    """A layer whose weights are a kernel and a bias, or a bare kernel if it has no bias."""

    def __init__(
        self, kernel_initializer: Initializer, bias_initializer: Initializer, use_bias: bool, name: str | None
    ) -> None:
        super().__init__(name=name)
        self._kernel_initializer, self._bias_initializer = kernel_initializer, bias_initializer
        self._use_bias = use_bias
        self.weight_names = ("kernel", "bias") if use_bias else ("kernel",)

    def draw_weights(self, kernel_shape: Sequence[int], bias_shape: Sequence[int]) -> Any:
        kernel = self._kernel_initializer(tuple(kernel_shape), random.derive(self.rng, 0))
        if not self._use_bias:
            return kernel
        return kernel, self._bias_initializer(tuple(bias_shape), random.derive(self.rng, 1))

    @property
    def kernel(self) -> jax.Array:
        return self.weights[0] if self._use_bias else self.weights

    def add_bias(self, y: jax.Array) -> jax.Array:
        return y + self.weights[1] if self._use_bias else y


@configurable
class Dense(Affine):
    """`x @ kernel + bias`, over the last axis.

    >>> Dense(5).output_signature(ShapeDtype((2, 7, 3)))
    ShapeDtype((2, 7, 5), float32)

    `use_bfloat16` stores the weights in bfloat16. To compute in it, give the call a `precision`.
    """

    def __init__(
        self,
        n_units: int,
        kernel_initializer: Initializer = GLOROT_UNIFORM,
        bias_initializer: Initializer = NEARLY_ZERO,
        use_bias: bool = True,
        use_bfloat16: bool = False,
        *,
        name: str | None = None,
    ) -> None:
        require_counts("Dense", n_units=n_units)
        super().__init__(kernel_initializer, bias_initializer, use_bias, name or f"Dense_{n_units}")
        self._n_units, self._use_bfloat16 = n_units, use_bfloat16

    @property
    def _kind(self) -> str:
        return "Dense"

    def init_weights_and_state(self, input_signature: ShapeDtype) -> None:
        weights = self.draw_weights((input_signature.shape[-1], self._n_units), (self._n_units,))
        self.weights = stored_as(weights, self._use_bfloat16)

    def forward(self, x: jax.Array) -> jax.Array:
        return self.add_bias(_project(x, self.kernel))


def require_width(x: jax.Array, width: int) -> None:
    if x.shape[-1] != width:
        raise LayerError(f"has weights for inputs of width {width}, got width {x.shape[-1]}.")


def _project(x: jax.Array, kernel: jax.Array, transposed: bool = False) -> jax.Array:
    require_width(x, kernel.shape[transposed])
    return precision.matmul(x, kernel, transposed)


class JoinedDense(Combinator):
    """`Branch` of `Dense` layers, computed as one matrix product. Their weights stay apart."""

    def __init__(self, *layers: Dense) -> None:
        super().__init__(layers, 1, len(layers))
        self._parts = layers

    def init_weights_and_state(self, input_signature: ShapeDtype) -> None:
        for part in self._parts:
            part.init(input_signature)

    def forward(self, x: jax.Array) -> tuple[jax.Array, ...]:
        if not jax.tree.leaves(self.weights):
            raise blame.not_initialized()
        if self.mode == "predict":  # Joining would copy the kernels for every token.
            return tuple(part(x) for part in self._parts)
        kernels = [part.kernel for part in self._parts]
        joined = _project(x, jnp.concatenate(kernels, axis=1))
        outputs = jnp.split(joined, list(itertools.accumulate(it.shape[1] for it in kernels[:-1])), axis=-1)
        return tuple(part.add_bias(y) for part, y in zip(self._parts, outputs, strict=True))


@configurable
class Embedding(Layer):
    """Looks up a trained vector for each id. An id outside the vocabulary is an error.

    >>> Embedding(100, 8).output_signature(ShapeDtype((2, 7), jnp.int32))
    ShapeDtype((2, 7, 8), float32)

    Under your own `jit`, which cannot raise, such an id gives NaN.
    """

    weight_names = ("table",)

    def __init__(
        self,
        vocab_size: int,
        d_feature: int,
        use_bfloat16: bool = False,
        kernel_initializer: Initializer = _UNIT_LENGTH_ROWS,
        *,
        name: str | None = None,
    ) -> None:
        require_counts("Embedding", vocab_size=vocab_size, d_feature=d_feature)
        super().__init__(name=name or f"Embedding_{vocab_size}_{d_feature}")
        self.vocab_size, self._d_feature = vocab_size, d_feature
        self._use_bfloat16, self._kernel_initializer = use_bfloat16, kernel_initializer

    @property
    def _kind(self) -> str:
        return "Embedding"

    def init_weights_and_state(self, input_signature: ShapeDtype) -> None:
        table = self._kernel_initializer((self.vocab_size, self._d_feature), self.rng)
        self.weights = stored_as(table, self._use_bfloat16)

    def forward(self, ids: jax.Array) -> jax.Array:
        ids = jnp.asarray(ids)
        if not jnp.issubdtype(ids.dtype, jnp.integer):
            raise LayerError(f"needs integer ids, got {ids.dtype}.")
        ids = ids.astype(jnp.int32)
        id_checks.require_ids(ids, len(self.weights), "token id")
        return self.weights.at[ids].get(mode="fill", wrap_negative_indices=False)


@configurable
class Unembedding(Layer):
    """Scores every token by its row in an `Embedding`, whose weights it shares: tied embeddings.

    >>> Unembedding(Embedding(100, 8)).output_signature(ShapeDtype((2, 7, 8)))
    ShapeDtype((2, 7, 100), float32)
    """

    def __init__(self, embedding: Embedding, *, use_bias: bool = False, name: str | None = None) -> None:
        super().__init__(name=name, sublayers_to_print=[])
        self.embedding = embedding
        self.weight_names = ("bias",) if use_bias else ()

    def init_weights_and_state(self, input_signature: ShapeDtype) -> None:
        self.embedding.init(ShapeDtype((1,), jnp.int32))
        if self.weight_names:
            self.weights = filled((self.embedding.vocab_size,), 0)

    def forward(self, x: jax.Array) -> jax.Array:
        logits = _project(x, self.embedding.weights, transposed=True)
        return logits + self.weights if self.weight_names else logits


@configurable
class Weights(Layer):
    """Takes nothing, and gives a trained array."""

    weight_names = ("value",)

    def __init__(
        self,
        initializer: Initializer,
        shape: Sequence[int] = (),
        use_bfloat16: bool = False,
        *,
        name: str | None = None,
    ) -> None:
        super().__init__(n_in=0, name=name or f"Weights_{tuple(shape)}")
        self._initializer, self._shape, self._use_bfloat16 = initializer, tuple(shape), use_bfloat16

    def init_weights_and_state(self, input_signature: Any) -> None:
        self.weights = stored_as(self._initializer(self._shape, self.rng), self._use_bfloat16)

    def forward(self, inputs: Any) -> jax.Array:
        return self.weights
