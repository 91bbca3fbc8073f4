"""gMLP: a language model with no attention and no position encoding (Liu et al. 2021)."""

from laminax.config import configurable
from laminax.layers import Dense, Embedding, GatedMLPBlock, LayerNorm, Serial, ShiftRight


@configurable
def GatedMLPLM(
    vocab_size: int,
    d_model: int = 512,
    d_ff: int = 2048,
    n_layers: int = 6,
    max_len: int = 256,
    *,
    dropout: float = 0.1,
    mode: str = "train",
) -> Serial:
    """Tokens `[batch, length]` to logits `[batch, length, vocab_size]`; a block has `max_len²` more weights.

    >>> from laminax.shapes import ShapeDtype
    >>> GatedMLPLM(256, d_model=32, n_layers=1).output_signature(ShapeDtype((2, 9), "int32"))
    ShapeDtype((2, 9, 256), float32)
    """
    return Serial(
        ShiftRight(mode=mode),
        Embedding(vocab_size, d_model, name="embedding"),
        [
            GatedMLPBlock(
                d_model, d_ff, max_len, causal=True, dropout=dropout, mode=mode, name=f"block_{index}"
            )
            for index in range(n_layers)
        ],
        LayerNorm(name="norm"),
        Dense(vocab_size, name="logits"),
    )
