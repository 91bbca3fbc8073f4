"""GPT-2: a pre-norm Transformer decoder with tied embeddings (Radford et al. 2019)."""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from laminax.arguments import PathLike
from laminax.config import configurable
from laminax.layers import (
    CausalAttention,
    Dropout,
    Embedding,
    FastGelu,
    FeedForward,
    Layer,
    LayerNorm,
    Residual,
    Serial,
    ShiftRight,
    Unembedding,
)
from laminax.models.bert import RandomPositions
from laminax.models.bert_heads import SMALL_NORMAL


class ShiftIn(ShiftRight):
    """`ShiftRight`, with `start_id` in front in place of zero.

    >>> ShiftIn(9)(jnp.array([[5, 6, 7]])).tolist()
    [[9, 5, 6]]
    """

    def __init__(self, start_id: int, mode: str = "train") -> None:
        super().__init__(1, mode)
        self.start_id = start_id

    def forward(self, x: jax.Array) -> jax.Array:
        if self.mode == "predict":
            return x
        return jnp.pad(x[:, :-1], [(0, 0), (1, 0)], constant_values=self.start_id)


@configurable
def GPT2(
    vocab_size: int = 50257,
    d_model: int = 768,
    d_ff: int | None = None,
    n_layers: int = 12,
    n_heads: int = 12,
    max_len: int = 1024,
    *,
    dropout: float = 0.1,
    attention_dropout: float = 0.1,
    embedding_dropout: float = 0.1,
    ff_activation: Callable[[], Layer] = FastGelu,
    epsilon: float = 1e-5,
    eos_id: int = 50256,
    shift: bool = False,
    init_checkpoint: PathLike | None = None,
    mode: str = "train",
) -> Serial:
    """Tokens `[batch, length]` to logits `[batch, length, vocab_size]` for the token after each.

    >>> from laminax.shapes import ShapeDtype
    >>> GPT2(100, d_model=8, n_layers=1, n_heads=2).output_signature(ShapeDtype((2, 9), "int32"))
    ShapeDtype((2, 9, 100), float32)

    With `shift` it puts `eos_id` in front of its input, and so predicts each token from those before it, as
    `TransformerLM` does and as the batches of `text_inputs` need. `d_ff` is `4 * d_model` by default.

    `init_checkpoint` is anything that `from_pretrained` takes. The checkpoint then decides every setting
    that is left at its default.
    """
    if init_checkpoint is not None:
        arguments = dict(locals())
        from laminax.models.pretrained.importing import from_arguments  # It builds on this module.

        return from_arguments(GPT2, "gpt2", arguments)

    def residual(layer: Layer) -> Layer:
        norm = LayerNorm(epsilon=epsilon, name=f"{layer.name}_norm")
        return Residual(norm, layer, Dropout(dropout, mode=mode))

    def block(name: str) -> Layer:
        attention = CausalAttention(d_model, n_heads, attention_dropout, max_len, mode=mode, name="attention")
        feed_forward = FeedForward(
            d_model, d_ff or 4 * d_model, activation=ff_activation, name="feed_forward"
        )
        return Serial(residual(attention), residual(feed_forward), name=name)

    embedding = Embedding(vocab_size, d_model, kernel_initializer=SMALL_NORMAL, name="embedding")
    return Serial(
        ShiftIn(eos_id, mode) if shift else None,
        embedding,
        RandomPositions(max_len, mode=mode, name="positions"),
        Dropout(embedding_dropout, mode=mode),
        [block(f"block_{index}") for index in range(n_layers)],
        LayerNorm(epsilon=epsilon, name="norm"),
        Unembedding(embedding, name="logits"),
    )
