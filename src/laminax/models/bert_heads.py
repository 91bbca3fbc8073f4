"""What goes on top of BERT. A head takes `pooled, sequence`, and the padding mask too if it takes three."""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from laminax.config import configurable
from laminax.errors import ConfigError, LayerError
from laminax.layers import (
    Add,
    Branch,
    Dense,
    Dropout,
    Embedding,
    Fn,
    Layer,
    LayerNorm,
    Parallel,
    RandomNormalInitializer,
    Select,
    Serial,
    Unembedding,
    WeightedCategoryCrossEntropy,
)

POOLINGS = ("mean", "cls", "max", "mean_sqrt_len")
SMALL_NORMAL = RandomNormalInitializer(0.02)


@configurable
def BERTClassifierHead(n_classes: int, *, dropout: float = 0.1) -> Serial:
    """Logits `[batch, n_classes]` for each text.

    >>> from laminax.shapes import ShapeDtype
    >>> BERTClassifierHead(3).output_signature((ShapeDtype((2, 8)), ShapeDtype((2, 5, 8))))
    ShapeDtype((2, 3), float32)
    """
    return Serial(Select([0], n_in=2), Dropout(dropout), Dense(n_classes, SMALL_NORMAL, name="classifier"))


@configurable
def BERTRegressionHead(*, dropout: float = 0.1) -> Serial:
    """One number for each text: `[batch]`."""
    return Serial(
        Select([0], n_in=2),
        Dropout(dropout),
        Dense(1, SMALL_NORMAL, name="regressor"),
        Fn("RemoveAxis", lambda x: x[..., 0]),
    )


@configurable
def BERTTaggingHead(n_classes: int, *, dropout: float = 0.1) -> Serial:
    """Logits `[batch, length, n_classes]` for each token."""
    return Serial(Select([1], n_in=2), Dropout(dropout), Dense(n_classes, SMALL_NORMAL, name="tagger"))


@configurable
def BERTEmbeddingHead(pooling: str = "mean", *, normalize: bool = False) -> Layer:
    """One vector `[batch, d_model]` for each text, from its tokens without the padding.

    >>> sequence, mask = jnp.array([[[1.0], [3.0], [9.0]]]), jnp.array([[True, True, False]])
    >>> BERTEmbeddingHead()((None, sequence, mask)).tolist()
    [[2.0]]

    `pooling` is "mean", "cls" (the first token), "max", or "mean_sqrt_len" (the sum over the root of the
    length). `normalize` scales each vector to length 1.
    """
    if pooling not in POOLINGS:
        raise ConfigError(f'pooling is one of {", ".join(POOLINGS)}; got "{pooling}".')

    def pool(pooled: jax.Array, sequence: jax.Array, mask: jax.Array) -> jax.Array:
        is_real = mask.reshape(*sequence.shape[:2], 1)
        if pooling == "cls":
            vectors = sequence[:, 0]
        elif pooling == "max":
            vectors = jnp.where(is_real, sequence, -1e9).max(axis=1)
        else:
            count = jnp.maximum(is_real.sum(axis=1), 1)
            vectors = jnp.where(is_real, sequence, 0).sum(axis=1) / count ** (1 if pooling == "mean" else 0.5)
        if normalize:
            return vectors * jax.lax.rsqrt(jnp.maximum(jnp.sum(vectors**2, axis=-1, keepdims=True), 1e-24))
        return vectors

    return Fn("Pool", pool)


@configurable
class BERTMLMHead(Layer):
    """Logits `[batch, length, vocab_size]` for the token at each position: the masked language model.

    It scores tokens by the embeddings of the `BERT` that it is given to, so it takes its sizes from there.
    `vocab_size` is accepted from programs written for Trax.
    """

    def __init__(self, vocab_size: int | None = None) -> None:
        super().__init__(n_in=2, name="masked_lm")
        self.body: Layer | None = None

    def tie(self, tokens: Embedding, d_model: int, activation: Callable[[], Layer], epsilon: float) -> None:
        self.body = Serial(
            Dense(d_model, SMALL_NORMAL, name="transform"),
            activation(),
            LayerNorm(epsilon=epsilon, name="norm"),
            Unembedding(tokens, use_bias=True, name="logits"),
        )

    def forward(self, inputs: tuple[jax.Array, jax.Array]) -> jax.Array:
        if self.body is None:
            raise LayerError("has no embeddings to share.", "Give it to the model: BERT(head=BERTMLMHead).")
        return self.body(inputs[1])


@configurable
def BERTPretrainingHead(n_classes: int = 2) -> Serial:
    """Logits for whether the second sentence follows the first, then those of `BERTMLMHead`."""
    return Branch(Dense(n_classes, SMALL_NORMAL, name="next_sentence"), BERTMLMHead())


@configurable
def BERTPretrainingLoss() -> Serial:
    """The sum of the next-sentence and the masked-token cross-entropies.

    It takes the two outputs of `BERTPretrainingHead`, the sentences' labels and weights, then the tokens'.
    """
    return Serial(
        Select([0, 2, 3, 1, 4, 5]),  # sentence logits, labels, weights, token logits, labels, weights
        Parallel(WeightedCategoryCrossEntropy(), WeightedCategoryCrossEntropy()),
        Add(),
    )
