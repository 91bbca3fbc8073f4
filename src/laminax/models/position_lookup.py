"""A Transformer that keeps positions apart from tokens, and does arithmetic on them."""

from laminax import layers as tl
from laminax.config import configurable
from laminax.layers import Layer, Serial


@configurable
def PositionLookupTransformerLM(
    vocab_size: int = 128,
    d_model: int = 256,
    d_ff: int = 512,
    n_layers: int = 3,
    n_heads: int = 4,
    dropout: float = 0.1,
    max_len: int = 100,
    mode: str = "train",
) -> Serial:
    """Tokens `[batch, length]` to logits `[batch, length, vocab_size]`, by `PositionLookupAttention`.

    >>> from laminax.shapes import ShapeDtype
    >>> PositionLookupTransformerLM(d_model=32, n_layers=1).output_signature(ShapeDtype((2, 9), "int32"))
    ShapeDtype((2, 9, 128), float32)

    Each token carries its own position and a pointer, which starts there and moves to where its heads look.
    So one block can find a separator, and the next can ask for the position `here - pointer`.
    """
    codes = tl.position_codes(max_len)

    def residual(layer: Layer) -> Layer:
        return tl.Residual(tl.LayerNorm(name=f"{layer.name}_norm"), layer, tl.Dropout(dropout, mode=mode))

    def block(index: int) -> Layer:
        return Serial(
            residual(
                tl.PositionLookupAttention(
                    codes, d_model, n_heads, dropout=dropout, mode=mode, name="attention"
                )
            ),
            residual(tl.FeedForward(d_model, d_ff, dropout=dropout, mode=mode, name="feed_forward")),
            name=f"block_{index}",
        )

    return Serial(
        tl.ShiftRight(mode=mode),
        tl.Embedding(vocab_size, d_model, name="embedding"),
        tl.Dropout(dropout, mode=mode),
        tl.NewPositionalEncoding(codes, mode=mode),  # vectors, here
        tl.Select([0, 1, 1]),  # vectors, pointer, here
        [block(index) for index in range(n_layers)],
        tl.Select([0], n_in=3),  # vectors
        tl.LayerNorm(name="norm"),
        tl.Dense(vocab_size, name="logits"),
    )
