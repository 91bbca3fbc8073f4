"""Pre-norm Transformers (Vaswani et al. 2017; Xiong et al. 2020)."""

import dataclasses
from collections.abc import Callable, Sequence

from laminax.config import configurable
from laminax.layers import (
    CausalAttention,
    Dense,
    Dropout,
    Embedding,
    FeedForward,
    Layer,
    LayerNorm,
    PositionalEncoding,
    Relu,
    Remat,
    Residual,
    Serial,
    ShiftRight,
    Unembedding,
)


@dataclasses.dataclass(frozen=True)
class _Parts:
    """Builds the parts of a Transformer from the settings that they all share."""

    d_model: int
    d_ff: int
    n_heads: int
    max_len: int
    dropout: float
    dropout_shared_axes: Sequence[int] | None
    mode: str
    ff_activation: Callable[[], Layer]

    def drop(self) -> Layer:
        return Dropout(self.dropout, self.dropout_shared_axes, self.mode)

    def positions(self) -> list[Layer]:
        return [self.drop(), PositionalEncoding(self.max_len, mode=self.mode, name="positions")]

    def residual(self, layer: Layer) -> Layer:
        return Residual(LayerNorm(name=f"{layer.name}_norm"), layer, self.drop())

    def causal_attention(self) -> Layer:
        return self.residual(
            CausalAttention(
                self.d_model, self.n_heads, self.dropout, self.max_len, mode=self.mode, name="attention"
            )
        )

    def feed_forward(self) -> Layer:
        settings = self.ff_activation, self.dropout, self.dropout_shared_axes, self.mode
        return self.residual(FeedForward(self.d_model, self.d_ff, *settings, name="feed_forward"))


@configurable
def TransformerLM(
    vocab_size: int,
    d_model: int = 512,
    d_ff: int = 2048,
    n_layers: int = 6,
    n_heads: int = 8,
    max_len: int = 2048,
    dropout: float = 0.1,
    dropout_shared_axes: Sequence[int] | None = None,
    mode: str = "train",
    ff_activation: Callable[[], Layer] = Relu,
    tie_embeddings: bool = False,
    remat: bool = False,
) -> Serial:
    """Tokens `[batch, length]` to logits `[batch, length, vocab_size]`, each from the tokens before it.

    >>> from laminax.shapes import ShapeDtype
    >>> TransformerLM(256, d_model=32, n_layers=1).output_signature(ShapeDtype((2, 9), "int32"))
    ShapeDtype((2, 9, 256), float32)

    `remat` recomputes each block in the backward pass, which trades time for memory.
    """
    parts = _Parts(d_model, d_ff, n_heads, max_len, dropout, dropout_shared_axes, mode, ff_activation)
    embedding = Embedding(vocab_size, d_model, name="embedding")
    blocks = [
        Serial(parts.causal_attention(), parts.feed_forward(), name=f"block_{index}")
        for index in range(n_layers)
    ]
    return Serial(
        ShiftRight(mode=mode),
        embedding,
        parts.positions(),
        [Remat(block) if remat else block for block in blocks],
        LayerNorm(name="norm"),
        Unembedding(embedding, name="logits") if tie_embeddings else Dense(vocab_size, name="logits"),
    )
